"""``python -m benchmarks.verified_copy SOURCE OUTPUT`` copies a flat folder on all cores."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK_BYTES = 1 << 20


def copy_share(source: Path, output: Path, number: int, shares: int) -> None:
    size = source.stat().st_size
    start, stop = size * number // shares, size * (number + 1) // shares
    block, back = bytearray(BLOCK_BYTES), bytearray(BLOCK_BYTES)
    with source.open("rb") as old, output.open("r+b") as new:
        for offset in range(start, stop, BLOCK_BYTES):
            if stop - offset < BLOCK_BYTES:
                block, back = bytearray(stop - offset), bytearray(stop - offset)
            os.preadv(old.fileno(), [block], offset)
            os.pwrite(new.fileno(), block, offset)
            os.preadv(new.fileno(), [back], offset)
            if block != back:
                raise SystemExit(f"{output} differs from {source} after byte {offset}")


def main() -> None:
    source, output = map(Path, sys.argv[1:])
    output.mkdir()
    files, cores = sorted(source.iterdir()), len(os.sched_getaffinity(0))
    for file in files:
        (output / file.name).touch()
        os.truncate(output / file.name, file.stat().st_size)
    with ThreadPoolExecutor(cores) as pool:
        # Those that run together write different files, since a file has one write lock.
        copies = [
            pool.submit(copy_share, file, output / file.name, number, cores)
            for number in range(cores)
            for file in files
        ]
        for copy in copies:
            copy.result()


if __name__ == "__main__":
    main()
