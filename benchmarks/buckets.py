"""Bucket to bucket in a SeaweedFS on loopback, beside downloading, converting and uploading.

All requests go through a relay, which counts them and can delay each.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.commands import Command, convert, flows, standing_server
from benchmarks.measure import Measurement, measure
from benchmarks.options import Options

OUTPUT = "s3://models/out"
_DENSE = "model=llama3_8b model.num_layers=4 model.vocab_size=32000 model.layout=hf"
_MOE = """model=tiny model.model_type=mixtral model.num_layers=12 model.num_experts=32
model.experts_per_token=2 model.hidden_size=256 model.ffn_size=256 model.num_heads=8"""


def _transfer(job: str, *arguments: object) -> Command:
    return [sys.executable, "-m", "benchmarks.transfer", job, *arguments]


def _by_way_of_a_disk(source: str, target: str, work: Path) -> Measurement:
    steps = [
        measure(_transfer("download", source, work / "down")),
        measure(convert(work / "down", work / "up", target)),
        measure(_transfer("upload", work / "up", OUTPUT)),
    ]
    for name in ("down", "up"):
        shutil.rmtree(work / name)
    return Measurement(sum(step.seconds for step in steps), max(step.peak_mib for step in steps))


@contextmanager
def _store(folder: Path) -> Iterator[Callable[[float], list[int]]]:
    """Yield a function that sets the delay, and gives the requests and bytes since last time."""
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", "tests.storage.servers", str(folder)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        replies = server.stdout
        assert replies
        os.environ.update(json.loads(replies.readline()))

        def set_delay(seconds: float) -> list[int]:
            print(seconds, file=server.stdin, flush=True)
            return list(json.loads(replies.readline()))

        yield set_delay


def buckets(work: Path, options: Options) -> None:
    measure(flows("sample", *_DENSE.split(), f"output.path={work / 'dense'}"))
    measure(flows("sample", *_MOE.split(), f"output.path={work / 'hf'}"))
    split = ("target=megatron", "target.tp=2", "target.ep=8", "history=false")
    measure(convert(work / "hf", work / "moe", *split))
    print("\n| Job | Delay | Requests | Read, over the source | Seconds | Peak MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    with standing_server(), _store(work / "store") as set_delay:
        for name, target in (("dense", "target=megatron_tp8"), ("moe", "target=hf")):
            source = f"s3://models/{name}"
            size = sum(path.stat().st_size for path in (work / name).rglob("*"))
            measure(_transfer("upload", work / name, source))
            ways = {
                "ckptflow": partial(measure, convert(source, OUTPUT, target)),
                "download, convert, upload": partial(_by_way_of_a_disk, source, target, work),
            }
            for delay in (0, 0.02):
                runs: dict[str, list[tuple[Measurement, int, int]]] = {way: [] for way in ways}
                for way in [*ways] * options.repeats:
                    set_delay(delay)
                    measurement, (requests, nbytes) = ways[way](), set_delay(0)
                    runs[way].append((measurement, requests, nbytes))
                    measure(_transfer("delete", OUTPUT))
                for way, each in runs.items():
                    seconds = statistics.median(run.seconds for run, _, _ in each)
                    peak, (_, requests, nbytes) = max(run.peak_mib for run, _, _ in each), each[-1]
                    figures = f"{requests:,} | {nbytes / size:.2f} | {seconds:.1f} | {peak:.0f}"
                    job = f"{name}, {size / 1e9:.2f} GB: {way}"
                    print(f"| {job} | {1000 * delay:.0f} ms | {figures} |", flush=True)


def bucket_plan(work: Path, options: Options) -> None:
    """All of DeepSeek-V3 in bf16, as objects with headers and no weights, to be planned."""
    source, program = "s3://models/deepseek", [sys.executable, "-m", "benchmarks.full_size"]
    split = "target.tp=2 target.ep=32 target.etp=1 target.pp=16 target.pipeline=Et*3|(tt|)*29m|L"
    with _store(work / "store"):
        measure([*program, "upload", source])
        for keys in (["target=megatron_dist"], ["target=megatron", *split.split()]):
            dry_run = measure(convert(source, OUTPUT, *keys, "dry_run=true"))
            print(f"\n{keys[0]}: dry run {dry_run.seconds:.1f} s, {dry_run.peak_mib:.0f} MiB")
            sys.stdout.flush()
            plan = [*program, "plan", f"source.path={source}", f"output.path={OUTPUT}", *keys]
            subprocess.run(plan, check=True)
