"""The local disk, and network file systems that are mounted on it."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptflow.base.errors import CkptflowError, can_pass
from ckptflow.base.units import show_size
from ckptflow.storage.base import Kind, Stamp


class LocalFile:
    def __init__(self, path: str, writing: bool) -> None:
        self._descriptor = os.open(path, os.O_RDWR if writing else os.O_RDONLY)

    def read_into(self, memory: memoryview, offset: int) -> int:
        return os.preadv(self._descriptor, [memory], offset)

    def write_at(self, data: bytes | memoryview, offset: int) -> None:
        while data:
            done = os.pwrite(self._descriptor, data, offset)
            data, offset = data[done:], offset + done

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class LocalDisk:
    def kind(self, path: str) -> Kind:
        local = Path(path)
        if local.is_file():
            return "file"
        if local.is_dir():
            return "folder"
        if local.exists():
            return "not a plain file"
        return "a link to nothing" if local.is_symlink() else "missing"

    def stamp(self, path: str) -> Stamp:
        status = Path(path).stat()
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def names(self, folder: str) -> list[str]:
        return [path.name for path in Path(folder).iterdir()]

    def walk(self, folder: str) -> Iterator[str]:
        for path in Path(folder).rglob("*"):
            if path.is_symlink() or not path.is_dir():
                yield path.relative_to(folder).as_posix()

    def resolve(self, path: str) -> str:
        return os.path.realpath(path)

    def open(self, path: str, writing: bool = False) -> LocalFile:
        return LocalFile(path, writing)

    def put(self, path: str, pieces: Iterable[bytes]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with Path(path).open("wb") as file:
            file.writelines(pieces)
        _sync(Path(path))

    def destination(self, path: str) -> "LocalDestination":
        return LocalDestination(Path(path))


def _sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LocalDestination:
    """A conversion is locked and staged in a hidden folder beside it, and renamed into place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = self.path.parent / f".{self.path.name}.ckptflow"
        self._replaced = self._work / "replaced"
        self._staging: Path | None = None

    def require_usable(self) -> None:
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

    def stage(self, name: str, sizes: dict[str, int], blank: Iterable[str]) -> str:
        """A new folder has a new name, so receipts for an earlier one can never apply to it."""
        prefix = f"staging-{name}-"
        for stale in self._work.glob("staging-*"):
            if not stale.name.startswith(prefix):
                shutil.rmtree(stale)
        folder = next(self._work.glob(prefix + "*"), self._work / (prefix + secrets.token_hex(4)))
        present = set(LocalDisk().walk(str(folder)))
        used = sum((folder / file).lstat().st_blocks * 512 for file in present)
        needed, free = sum(sizes.values()) - used, shutil.disk_usage(self._work).free
        if needed > free:
            raise CkptflowError(
                f"The output needs {show_size(needed)}, and the disk of {self.path} "
                f"has {show_size(free)} free. Free some space, or choose another output.path."
            )
        for file in present - set(sizes):
            (folder / file).unlink()
        for file in blank:
            path = folder / file
            if file not in present or path.stat().st_size != sizes[file]:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
                os.truncate(path, sizes[file])
        self._staging = folder
        return str(folder)

    def publish(self, staging: str) -> None:
        for path in (Path(staging), *Path(staging).rglob("*")):
            _sync(path)
        if self.path.exists():
            self.path.rename(self._replaced)
        Path(staging).rename(self.path)
        _sync(self.path.parent)
        shutil.rmtree(self._replaced, ignore_errors=True)

    def replace_file(self, name: str, data: bytes) -> None:
        LocalDisk().put(str(self._work / name), [data])
        (self._work / name).replace(self.path / name)
