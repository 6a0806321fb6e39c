"""Records the CRCs of the bytes that are read, so that checking a source needs no second read."""

from zlib_ng import zlib_ng

from ckptflow.tensors.recipes import Extent


class CrcLog:
    """Records the CRC of each unbroken run of reads, so that a zip's CRCs need no second read."""

    def __init__(self) -> None:
        self._runs: dict[tuple[str, int], Extent] = {}  # by file, and where the run ends

    def add(self, path: str, offset: int, data: memoryview) -> None:
        """Record a read, extending the CRC of the run of reads that ends at this offset."""
        run = self._runs.pop((path, offset), Extent(offset, 0))
        longer = Extent(run.offset, run.length + len(data), zlib_ng.crc32(data, run.crc))
        self._runs[path, offset + len(data)] = longer

    def by_file(self) -> dict[str, list[Extent]]:
        runs: dict[str, list[Extent]] = {}
        for (path, _), run in self._runs.items():
            runs.setdefault(path, []).append(run)
        return runs
