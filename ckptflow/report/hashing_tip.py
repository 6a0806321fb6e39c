"""Suggests output.checksum=blake3 where SHA-256 took much of a long run."""

import hashlib
import time

from ckptflow.output.manifest import Manifest

_LONG_RUN_SECONDS = 60
_LEAST_SHARE = 1 / 3


def measure_sha256() -> float:
    """Return the bytes a second that one core hashes. It depends on the CPU's SHA instructions."""
    data, started = bytes(16 << 20), time.thread_time()
    hashlib.sha256(data)
    return len(data) / (time.thread_time() - started)


def suggest_blake3(manifest: Manifest, seconds: float, cores: int) -> list[tuple[str, str]]:
    """Return the summary's line for a run that wrote this output in ``seconds``, if it has one."""
    if manifest.checksum != "sha256" or seconds < _LONG_RUN_SECONDS:
        return []
    sizes = [file.stamp.size for file in manifest.files.values()]
    hashing = max(*sizes, sum(sizes) / cores) / measure_sha256()  # one file has one core
    if hashing < _LEAST_SHARE * seconds:
        return []
    return [("Tip", f"SHA-256 took about {hashing:.0f} s. output.checksum=blake3 is faster.")]
