"""Time whole commands side by side, and print the tables of docs/performance.md. Linux only.

It needs about 52 GB of disk, and memory for the input, the output and the baselines (20 GB).
"""

import argparse
import os
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import buckets, quantizing, samples, trainers
from benchmarks.commands import ROOT
from benchmarks.options import Options

USUAL = (
    samples.warm, samples.checksums, samples.scripts, samples.cold, samples.moe, samples.experts,
    samples.deepseek, samples.nemotron, samples.vision, samples.reads, samples.quick,
    quantizing.quantize, quantizing.average,
    trainers.zero, trainers.dcp, trainers.lora, trainers.many_ranks,
    buckets.buckets, buckets.bucket_plan,
)  # fmt: skip
SECTIONS = {section.__name__: section for section in (*USUAL, samples.many_cores)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline-python", default=".venv-baseline/bin/python", help="has transformers 4.47.1"
    )
    parser.add_argument("--disk", type=Path, default=ROOT / "outputs")
    parser.add_argument("--memory", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--repeats", type=int, default=4)
    usual = [section.__name__ for section in USUAL]
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=usual)
    parser.add_argument("--layers", type=int, default=9, help="of the sharded models; 9 is 2.1 GB")
    arguments = parser.parse_args()
    arguments.disk.mkdir(exist_ok=True)
    baseline = str(Path(arguments.baseline_python).absolute())
    with (
        TemporaryDirectory(dir=arguments.disk.absolute()) as on_disk,
        TemporaryDirectory(dir=arguments.memory.absolute()) as in_memory,
        chdir(on_disk),
    ):
        options = Options(Path(in_memory, "out"), arguments.repeats, baseline, arguments.layers)
        os.environ |= {
            "PREFECT_HOME": f"{on_disk}/prefect",
            "PYTHONPATH": str(ROOT),
            "DO_NOT_TRACK": "1",
        }
        os.environ.pop("PREFECT_API_URL", None)
        for name in arguments.sections:
            with TemporaryDirectory(dir=on_disk) as work:
                SECTIONS[name](Path(work), options)


if __name__ == "__main__":
    main()
