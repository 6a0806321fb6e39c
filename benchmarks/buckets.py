"""Bucket to bucket in a SeaweedFS on loopback, beside downloading, converting and uploading."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.commands import Command, convert, flows, standing_server
from benchmarks.measure import Measurement, measure
from benchmarks.options import Options
from benchmarks.tables import Runs, print_table

SOURCE, OUTPUT, TP8 = "s3://models/in", "s3://models/out", "target=megatron_tp8"


def _transfer(job: str, *arguments: object) -> Command:
    return [sys.executable, "-m", "benchmarks.transfer", job, *arguments]


def _by_way_of_a_disk(work: Path) -> Measurement:
    steps = [
        measure(_transfer("download", SOURCE, work / "down")),
        measure(convert(work / "down", work / "up", TP8)),
        measure(_transfer("upload", work / "up", OUTPUT)),
    ]
    for name in ("down", "up"):
        shutil.rmtree(work / name)
    seconds, peaks, written = zip(*steps, strict=True)
    return Measurement(sum(seconds), max(peaks), sum(written))


def buckets(work: Path, options: Options) -> None:
    with standing_server():
        print_table("Bucket to bucket, TP 8", _compare(work, options.repeats))


def _compare(work: Path, repeats: int) -> Runs:
    """The requests are counted in a run of their own, since counting them takes time."""
    (work / "store").mkdir(parents=True)
    shape = ("model=llama3_8b", "model.num_layers=4", "model.vocab_size=32000", "model.layout=hf")
    measure(flows("sample", *shape, f"output.path={work / 'in'}"))
    size = sum(path.stat().st_size for path in (work / "in").iterdir())
    command = [sys.executable, "-m", "tests.storage.servers", work / "store"]
    runs: Runs = {"ckptflow": [], "download, convert, upload": []}
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        assert server.stdout
        settings, relay = json.loads(server.stdout.readline())
        os.environ.update(settings)
        measure(_transfer("upload", work / "in", SOURCE))
        for _ in range(repeats):
            runs["ckptflow"].append(measure(convert(SOURCE, OUTPUT, TP8)))
            measure(_transfer("delete", OUTPUT))
            runs["download, convert, upload"].append(_by_way_of_a_disk(work))
            measure(_transfer("delete", OUTPUT))
        measure(["env", f"AWS_ENDPOINT_URL={relay}", *convert(SOURCE, OUTPUT, TP8)])
        print("in/", file=server.stdin, flush=True)
        print(f"\nA source of {size:,} bytes: {server.stdout.readline().strip()}")
    for name, each in runs.items():
        print(f"{name} wrote up to {max(run.written_mb for run in each):,.1f} MB to the disk.")
    return runs
