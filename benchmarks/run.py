"""Time whole commands side by side, and print the tables of docs/performance.md. Linux only.

It needs about 27 GB of disk, and memory for the input, the output and the baselines (20 GB).
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import buckets, trainers
from benchmarks.commands import Command, convert, flows
from benchmarks.measure import Measurement, bytes_read, drop_from_cache, load_into_cache, measure

ROOT = Path(__file__).parents[1]
LLAMA_SECTIONS = ("warm", "cold", "scaling", "experts", "reads", "quick")
SECTIONS = (*LLAMA_SECTIONS, *trainers.SECTIONS, "buckets")
COPY = "cp + cmp"


def sample(folder: Path, layers: int) -> Path:
    measure(
        flows("sample", "model=llama13b", f"model.num_layers={layers}", f"output.path={folder}")
    )
    return folder


def add_tokenizer(folder: Path) -> None:
    """transformers' script wants one with a piece for each embedding row."""
    script = """
import sys
from sentencepiece import sentencepiece_model_pb2 as pb
model = pb.ModelProto(trainer_spec={"model_type": "BPE"}, normalizer_spec={"name": "identity"})
for piece, kind in [("<unk>", 2), ("<s>", 3), ("</s>", 3)]:
    model.pieces.add(piece=piece, type=kind)
for number in range(31997):
    model.pieces.add(piece=chr(0x20000 + number))
open(sys.argv[1], "wb").write(model.SerializeToString())
"""
    measure([sys.executable, "-c", script, folder / "tokenizer.model"])


@contextmanager
def standing_server() -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = list(map(str, flows("ui", f"port={port}")))
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline(), "the server did not start"
        try:
            yield
        finally:
            process.terminate()


def contenders(work: Path, output: Path, baseline_python: str) -> dict[str, tuple[Path, Command]]:
    meta, hf, megatron = work / "meta", work / "hf", work / "megatron"
    script = [baseline_python, "-m", "transformers.models.llama.convert_llama_weights_to_hf"]
    script += ["--input_dir", str(meta), "--num_shards", "2", "--llama_version", "2"]
    usual = [sys.executable, "-m", "benchmarks.baselines"]
    copy_and_compare = 'cp -r "$0" "$1" && for f in "$0"/*; do cmp "$f" "$1/${f##*/}"; done'
    return {
        "cp": (meta, ["cp", "-r", meta, output]),
        COPY: (meta, ["sh", "-ec", copy_and_compare, meta, output]),
        "ckptflow: Meta to megatron_tp4": (meta, convert(meta, output, "target=megatron_tp4")),
        "ckptflow: Meta to hf": (meta, convert(meta, output, "target=hf")),
        "ckptflow: hf to megatron_tp4": (hf, convert(hf, output, "target=megatron_tp4")),
        "ckptflow: hf to megatron_tp8": (hf, convert(hf, output, "target=megatron_tp8")),
        "ckptflow: megatron to hf": (megatron, convert(megatron, output, "target=hf")),
        "ckptflow: hf to 1 GB shards": (hf, convert(hf, output, "target.max_shard_size=1GB")),
        "transformers' script: Meta to hf": (meta, [*script, "--output_dir", output]),
        "load everything: hf to TP 4": (hf, [*usual, "megatron", hf, output]),
        "transformers' load and save: 1 GB shards": (hf, [*usual, "reshard", hf, output]),
    }


def median(runs: list[Measurement]) -> Measurement:
    return Measurement(statistics.median(r.seconds for r in runs), max(r.peak_mib for r in runs))


def print_table(title: str, runs: dict[str, list[Measurement]]) -> None:
    header = [title, "Seconds", "Range", "Peak MiB"]
    if COPY in runs:
        header.append(f"Against {COPY}")
    rows = [header, ["---", *["--:"] * (len(header) - 1)]]
    for name, each in runs.items():
        (seconds, peak, _), times = median(each), sorted(run.seconds for run in each)
        rows.append([name, f"{seconds:.1f}", f"{times[0]:.1f} to {times[-1]:.1f}", f"{peak:.0f}"])
        if COPY in runs:
            rows[-1].append(f"{seconds / median(runs[COPY]).seconds:.2f}")
    print("".join(f"\n| {' | '.join(row)} |" for row in rows), flush=True)


def side_by_side(
    commands: dict[str, tuple[Path, Command]],
    output: Path,
    repeats: int,
    cold: bool = False,
    pause: float = 0,
) -> dict[str, list[Measurement]]:
    """Rounds of every command, so that a slow spell of the machine falls on all alike."""
    runs: dict[str, list[Measurement]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, (source, command) in commands.items():
            (drop_from_cache if cold else load_into_cache)(source)
            shutil.rmtree(output, ignore_errors=True)
            time.sleep(pause)
            synced = ["sh", "-c", '"$@" && sync', "sh", *command]
            runs[name].append(measure(synced if cold else command))
    shutil.rmtree(output)
    return runs


def scaling(work: Path, output: Path, repeats: int) -> None:
    runs: dict[str, list[Measurement]] = {}
    for layers in (2, 6, 20):
        source = sample(work / "scaled", layers)
        size = sum(path.stat().st_size for path in source.iterdir()) / 1e9
        command = convert(source, output, "target=megatron_tp4")
        runs |= side_by_side(
            {f"{layers} layers, {size:.1f} GB": (source, command)}, output, repeats, cold=True
        )
        shutil.rmtree(source)
    print_table("Meta to megatron_tp4, cold", runs)


def experts(work: Path, output: Path, repeats: int) -> None:
    """DeepSeek-V3's numbers of layers and experts, with tiny tensors: the plan is all the cost."""
    facts = "model_type=mixtral num_layers=61 num_experts=256 experts_per_token=8 num_heads=8"
    keys = [f"model.{fact}" for fact in (*facts.split(), "hidden_size=16", "ffn_size=8")]
    measure(flows("sample", "model=tiny", *keys, f"output.path={work / 'experts'}"))
    split = convert(work / "experts", output, "target=megatron", "target.tp=8", "target.ep=32")
    commands = {"with history": split, "`history=false`": [*split, "history=false"]}
    runs = side_by_side(
        {name: (work / "experts", c) for name, c in commands.items()}, output, repeats
    )
    print_table("61 layers of 256 experts, to TP 8 and EP 32", runs)


def reads(source: Path, output: Path) -> None:
    from ckptflow import conversion, steps
    from ckptflow.base.runner import Runner
    from ckptflow.output.settings import Request, make_target
    from ckptflow.source.settings import Source

    model = conversion.read(origin := Source(path=str(source)))
    size = sum(stamp.size for stamp in model.description.files.values())
    print("\n| TP | Bytes that `save` reads, over the source's |\n|--:|--:|")
    for tp in (1, 2, 4, 8):
        request = Request(source=origin, target=make_target("megatron", tp=tp), output=str(output))
        planned = conversion.Conversion(request, Runner(), model)
        with planned.destination.locked():
            staging, before = steps.stage(planned.destination, planned.plan), bytes_read()
            for slab in planned.plan.slabs:
                steps.save(slab, staging)
            print(f"| {tp} | {(bytes_read() - before) / size:.3f} |", flush=True)
            shutil.rmtree(staging)


def quick(meta: Path, output: Path, repeats: int) -> dict[str, list[Measurement]]:
    measure(convert(meta, output))
    commands = {
        "`--help`": (flows("convert", "--help"), 0),
        "a mistyped key": (flows("convert", "target.pt=4"), 1),
        "`inspect`": (flows("inspect", meta), 0),
        "`dry_run`": (convert(meta, output, "target=megatron_tp4", "dry_run=true"), 0),
        "importing Prefect": ([sys.executable, "-c", "from prefect import flow, task"], 0),
        "an up-to-date rerun": (convert(meta, output), 0),
    }
    return {name: [measure(*each) for _ in range(repeats)] for name, each in commands.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline-python", default=".venv-baseline/bin/python", help="has transformers 4.47.1"
    )
    parser.add_argument("--disk", type=Path, default=ROOT / "outputs")
    parser.add_argument("--memory", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--repeats", type=int, default=3)
    # A virtual machine may hand freed memory back to its host within seconds, and be slow to get it
    # again. With no pause, only a command that writes at once reuses the last output's pages.
    parser.add_argument("--pause", type=float, default=5, help="seconds before each warm run")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--layers", type=int, default=9, help="of the sharded models; 9 is 2.1 GB")
    arguments = parser.parse_args()
    baseline, repeats = str(Path(arguments.baseline_python).absolute()), arguments.repeats
    with (
        tempfile.TemporaryDirectory(dir=arguments.disk.absolute()) as on_disk,
        tempfile.TemporaryDirectory(dir=arguments.memory.absolute()) as in_memory,
    ):
        work, fast, slow = Path(on_disk), Path(in_memory, "out"), Path(on_disk, "out")
        os.chdir(work)
        os.environ |= {
            "PREFECT_HOME": str(work / "prefect"),
            "PYTHONPATH": str(ROOT),
            "DO_NOT_TRACK": "1",
        }
        os.environ.pop("PREFECT_API_URL", None)
        for name in filter(trainers.SECTIONS.__contains__, arguments.sections):
            title, commands = trainers.SECTIONS[name](work / name, fast, arguments.layers)
            with standing_server():
                print_table(title, side_by_side(commands, fast, repeats, pause=arguments.pause))
            shutil.rmtree(work / name)
        if "buckets" in arguments.sections:
            with standing_server():
                print_table("Bucket to bucket, TP 8", buckets.compare(work / "buckets", repeats))
            shutil.rmtree(work / "buckets")
        if not set(LLAMA_SECTIONS) & set(arguments.sections):
            return
        meta = sample(work / "meta", 6)
        add_tokenizer(meta)
        with standing_server():
            if {"warm", "cold"} & set(arguments.sections):
                measure(convert(meta, work / "hf", "target=hf"))
                measure(convert(meta, work / "megatron", "target=megatron_tp4"))
            if "warm" in arguments.sections:
                commands = contenders(work, fast, baseline)
                print_table("Warm", side_by_side(commands, fast, repeats, pause=arguments.pause))
            if "cold" in arguments.sections:
                commands = contenders(work, slow, baseline)
                print_table("Cold", side_by_side(commands, slow, repeats, cold=True))
            for made in ("hf", "megatron"):
                shutil.rmtree(work / made, ignore_errors=True)
            if "scaling" in arguments.sections:
                scaling(work, slow, repeats)
            if "experts" in arguments.sections:
                experts(work, slow, repeats)
            if "reads" in arguments.sections:
                reads(meta, fast)
            answers = quick(meta, slow, repeats) if "quick" in arguments.sections else {}
        if answers:
            answers["the same, with no standing server"] = [
                measure(convert(meta, slow)) for _ in range(repeats)
            ]
            print_table("Fixed costs", answers)


if __name__ == "__main__":
    main()
