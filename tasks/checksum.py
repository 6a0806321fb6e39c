from pathlib import Path

from ckptflow.output import manifest
from ckptflow.output.manifest import FileRecord
from ckptflow.storage.files import Stamp
from tasks import meter
from tasks.base import Packed, pack, step


@step(cached=True)
def checksum(folder: str, files: Packed[dict[str, Stamp]]) -> Packed[dict[str, FileRecord]]:
    """SHA-256 of some files."""
    names = files.open(dict[str, Stamp])
    return pack({name: manifest.checksum(Path(folder, name), meter.tick) for name in names})
