"""The output folder, and the hidden folder beside it where a conversion is locked and staged."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptflow.base.errors import CkptflowError, can_pass
from ckptflow.base.units import show_size
from ckptflow.layouts.checkpoint import MANIFEST, Description
from ckptflow.output.manifest import Manifest, listing, manifest_bytes
from ckptflow.output.plan import Plan
from ckptflow.storage.files import sync, write_atomically
from ckptflow.storage.paths import user_path


class Destination:
    def __init__(self, path: str) -> None:
        self.path = user_path(path).resolve()
        self._work = self.path.parent / f".{self.path.name}.ckptflow"
        self._replaced = self._work / "replaced"
        self._staging: Path | None = None

    def require_usable(self, source: Description) -> None:
        own = Path(source.path)
        read = [own, *map(Path, source.files)]
        read += [Path(file.path) for file in source.attachments.side_files.values() if file.path]
        holds_source = any(
            p.is_relative_to(self.path) or p.resolve().is_relative_to(self.path) for p in read
        )
        if source.files and (holds_source or self.path.is_relative_to(own)):
            raise CkptflowError(
                f"{self.path} overlaps the source {own}, which is never written to. "
                "Choose another output.path."
            )
        nearest = self._nearest()
        if not nearest.is_dir():
            raise CkptflowError(f"{nearest} is a file. Set output.path to a folder.")
        if os.path.ismount(self.path):
            raise CkptflowError(
                f"{self.path} is a mount point, so a finished folder cannot be renamed onto it. "
                "Set output.path to a folder inside it."
            )

    def _nearest(self) -> Path:
        return next(path for path in (self.path, *self.path.parents) if path.exists())

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._nearest()).free

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock is the operating system's, so it ends with the process however that ends."""
        lock = self._work / "lock"
        descriptor = self._acquire(lock)
        try:
            if self._replaced.exists() and not self.path.exists():  # killed between two renames
                self._replaced.rename(self.path)
            shutil.rmtree(self._replaced, ignore_errors=True)
            yield
        except CkptflowError as error:
            if not can_pass(error) and self._staging:  # running again would not get further
                shutil.rmtree(self._staging, ignore_errors=True)
            raise
        finally:
            lock.unlink(missing_ok=True)
            with suppress(OSError):
                self._work.rmdir()
            os.close(descriptor)

    def _acquire(self, lock: Path) -> int:
        while True:
            self._work.mkdir(parents=True, exist_ok=True)
            try:
                descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
            except FileNotFoundError:  # the last holder was just clearing up
                continue
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(descriptor), lock.stat()):
                        return descriptor
            except BlockingIOError:
                os.close(descriptor)
                raise CkptflowError(
                    f"Another run is writing {self.path}. "
                    "Wait for it, or choose another output.path."
                ) from None
            os.close(descriptor)

    def stage(self, plan: Plan) -> Path:
        """A folder with every weight file at its full size: an unfinished run's, or a new one.

        A new folder has a new name, so receipts for an earlier one can never apply to it.
        """
        prefix = f"staging-{plan.digest()[:24]}-"
        for stale in self._work.glob("staging-*"):
            if not stale.name.startswith(prefix):
                shutil.rmtree(stale)
        folder = next(self._work.glob(prefix + "*"), self._work / (prefix + secrets.token_hex(4)))
        present = listing(folder)
        used = sum((folder / name).lstat().st_blocks * 512 for name in present)
        if plan.nbytes - used > (free := shutil.disk_usage(self._work).free):
            raise CkptflowError(
                f"The output needs {show_size(plan.nbytes - used)}, and the disk of {self.path} "
                f"has {show_size(free)} free. Free some space, or choose another output.path."
            )
        for name in set(present) - set(plan.sizes):
            (folder / name).unlink()
        for file in plan.weights:
            path = folder / file.name
            if file.name not in present or path.stat().st_size != plan.sizes[file.name]:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
                os.truncate(path, plan.sizes[file.name])
        self._staging = folder
        return folder

    def publish(self, staging: Path) -> None:
        for folder in (staging, *(path for path in staging.rglob("*") if path.is_dir())):
            sync(folder)
        if self.path.exists():
            self.path.rename(self._replaced)
        staging.rename(self.path)
        sync(self.path.parent)
        shutil.rmtree(self._replaced, ignore_errors=True)

    def rewrite_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.path / MANIFEST, manifest_bytes(manifest), self._work / MANIFEST)
