"""The local disk, and network file systems that are mounted on it."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from ckptflow.base.errors import CkptflowError, is_final
from ckptflow.base.units import show_size
from ckptflow.storage import locks
from ckptflow.storage.base import Kind, Stamp
from ckptflow.storage.staging import RECORDS

_WORK_SUFFIX = ".ckptflow"
# What mounted buckets answer to a write in the middle of a file, or to the rename of a folder.
_UNSUPPORTED_ERRNOS = (
    errno.EBADF, errno.EINVAL, errno.EMFILE, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.ESPIPE,
    errno.EXDEV,
)  # fmt: skip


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
        try:
            mode = os.stat(path).st_mode  # noqa: PTH116 (finding a layout asks hundreds of times)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return "a link to nothing" if os.path.islink(path) else "missing"  # noqa: PTH114
        except OSError as error:
            if error.errno == errno.ELOOP:
                return "a link to nothing"
            raise
        if stat.S_ISREG(mode):
            return "file"
        return "folder" if stat.S_ISDIR(mode) else "not a plain file"

    def stamp(self, path: str) -> Stamp:
        status = Path(path).stat()
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def forget(self) -> None:
        pass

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

    def unfinished_under(self, folder: str) -> list[str]:
        """Return the outputs at or under the folder that have unfinished work.

        An output ``NAME`` has some if the hidden work folder ``.NAME.ckptflow`` is beside it.
        """
        found = [folder] if _work_folder(Path(folder)).is_dir() else []
        for parent, folders, _ in os.walk(folder):
            hidden = [name for name in folders if name.startswith(".")]
            outputs = [Path(parent, name[1:].removesuffix(_WORK_SUFFIX)) for name in hidden]
            found += [str(path) for path in outputs if _work_folder(path).is_dir()]
        return sorted(path for path in set(found) if not _work_folder(Path(path)).is_symlink())


def _work_folder(output: Path) -> Path:
    """Return the hidden folder beside an output, in which it is locked and staged."""
    return output.parent / f".{output.name}{_WORK_SUFFIX}"


def _sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems, such as CIFS, cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def _create_blank_file(path: Path, size: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.truncate(path, size)


class LocalDestination:
    """An output that is locked and staged in a hidden folder beside it, then renamed into place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = _work_folder(path)
        self._replaced = self._work / "replaced"
        self._staging: Path | None = None
        self._require_lock: Callable[[], None] = lambda: None
        self._probed = False

    def require_usable(self) -> None:
        for path in (self.path, *self.path.parents):
            if path.is_symlink():  # self.path is already resolved, so a link left in it is a loop
                raise CkptflowError(f"{path} is a loop of links. Choose another output.path.")
        nearest = self._nearest_existing_path()
        if not nearest.is_dir():
            raise CkptflowError(f"{nearest} is a file. Set output.path to a folder.")
        if os.path.ismount(self.path):
            raise CkptflowError(
                f"{self.path} is a mount point, so a finished folder cannot be renamed onto it. "
                "Set output.path to a folder inside it."
            )

    def _nearest_existing_path(self) -> Path:
        return next(path for path in (self.path, *self.path.parents) if path.exists())

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._nearest_existing_path()).free

    def is_half_published(self) -> bool:
        """Return whether the old output was moved aside, and the new one is not yet in place."""
        return self._replaced.exists() and not self.path.exists()

    def unfinished_bytes(self) -> int | None:
        """Return the disk space of earlier runs' staged files, or None if a run has the lock."""
        if locks.is_locked(self._work):
            return None
        # Staged files are sparse, so count their 512-byte blocks and not their sizes.
        return sum(path.lstat().st_blocks * 512 for path in self._work.glob("staging-*/**/*"))

    def discard(self) -> None:
        with self.locked():
            for staging in self._work.glob("staging-*"):
                shutil.rmtree(staging)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the output, and restore the old one if a run was killed while replacing it.

        After an error that a new run would only repeat, the staged files are deleted.
        """
        with ExitStack() as stack:
            with self._report_unsupported("open a file to read and write it"):
                self._require_lock = stack.enter_context(locks.hold_lock(self._work, self.path))
            if self.is_half_published():
                self._replaced.rename(self.path)
            shutil.rmtree(self._replaced, ignore_errors=True)
            if not self.path.exists():  # an existing output may be up to date, and need no writes
                self._probe_file_system()
            try:
                yield
            except (CkptflowError, OSError) as error:
                if is_final(error) and self._staging:
                    self._require_lock()  # raises if another run has taken over
                    shutil.rmtree(self._staging, ignore_errors=True)
                raise
            finally:
                self._delete_stale_records()

    def _delete_stale_records(self) -> None:
        """Delete the notes on staging folders that were published or discarded."""
        with suppress(OSError):  # which must not hide how the run ended
            staging_folders = {path.name for path in self._work.iterdir()}
            for records in (self._work / RECORDS).iterdir():
                if records.name not in staging_folders:
                    shutil.rmtree(records)
            (self._work / RECORDS).rmdir()

    @contextmanager
    def _report_unsupported(self, operation: str) -> Iterator[None]:
        """Turn an OSError that means "unsupported" into a message that names the operation."""
        try:
            yield
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            raise CkptflowError(
                f"The file system of {self.path} cannot {operation} ({error.strerror}). If it is a "
                "mounted bucket, set output.path=s3://BUCKET/PREFIX. Otherwise choose another disk."
            ) from None

    def _probe_file_system(self) -> None:
        """Try, on a tiny file, the operations that writing and publishing will need."""
        if self._probed:
            return
        probe = self._work / "probe"
        shutil.rmtree(probe, ignore_errors=True)
        (probe / "before").mkdir(parents=True)
        try:
            with self._report_unsupported("write in the middle of a file"):
                _create_blank_file(probe / "before/file", 2)
                with closing(LocalFile(str(probe / "before/file"), writing=True)) as file:
                    file.write_at(b"x", 1)
                    file.sync()
            with self._report_unsupported("rename a folder"):
                (probe / "before").rename(probe / "after")
        finally:
            shutil.rmtree(probe, ignore_errors=True)
        self._probed = True

    def stage(self, name: str, sizes: dict[str, int], blank: Iterable[str]) -> str:
        """Return a staging folder for the output, reusing an unfinished one of that ``name``.

        ``sizes`` gives each file's size by its relative path. The files named in ``blank`` are
        created at full size, to be written in any order. A new folder gets a random suffix, so
        that the records of what was written to an earlier folder never apply to it.
        """
        self._probe_file_system()
        prefix = f"staging-{name}-"
        for stale in self._work.glob("staging-*"):
            if not stale.name.startswith(prefix):
                shutil.rmtree(stale)
        unfinished = next(self._work.glob(prefix + "*"), None)
        folder = unfinished or self._work / (prefix + secrets.token_hex(4))
        present = set(LocalDisk().walk(str(folder)))
        used = sum((folder / file).lstat().st_blocks * 512 for file in present)
        needed = sum(sizes.values()) - used
        free = shutil.disk_usage(self._work).free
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
                _create_blank_file(path, sizes[file])
        self._staging = folder
        return str(folder)

    def publish(self, staging: str, old: list[str], markers: Sequence[str]) -> dict[str, Stamp]:
        """Rename the staging folder to the output path, replacing any old output.

        A folder's rename changes no file's stamp and needs no order, so the result is empty, and
        ``old`` and ``markers`` are unused.
        """
        for path in (Path(staging), *Path(staging).rglob("*")):
            _sync(path)
        self._require_lock()
        if self.path.exists():
            self.path.rename(self._replaced)
        try:
            Path(staging).rename(self.path)
        finally:
            if self.is_half_published():  # the rename failed, so put the old output back
                self._replaced.rename(self.path)
        _sync(self.path.parent)
        shutil.rmtree(self._replaced, ignore_errors=True)
        return {}

    def replace_file(self, name: str, data: bytes) -> None:
        LocalDisk().put(str(self._work / name), [data])
        (self._work / name).replace(self.path / name)
