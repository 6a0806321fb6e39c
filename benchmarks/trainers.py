"""Shards and adapters from the real trainers, beside the tools that those come with."""

import json
import sys
from pathlib import Path

from benchmarks.commands import ROOT, Command, convert, flows
from benchmarks.measure import measure
from benchmarks.options import Options
from benchmarks.tables import Contenders, print_table, print_warm

WITH_TRAINERS = ["env", f"PYTHONPATH={ROOT}:{ROOT / '.judges/trainers'}", "DS_ACCELERATOR=cpu"]
# TinyLlama's width. A layer has 44 M parameters, and the embedding and head 131 M together.
_SIZES = {"hidden": 2048, "ffn": 5632, "heads": 32, "kv_heads": 4, "vocab": 32000}


def _made(kind: str, folder: Path, **options: object) -> tuple[Path, Path]:
    """A checkpoint and its base, from the producers of the tests."""
    order = json.dumps(_SIZES | options)
    measure([sys.executable, "-m", "tests.stores.producers.workshop", kind, folder, order])
    (checkpoint,) = folder.glob(f"*/{kind}/ckpt")
    return checkpoint, checkpoint.with_name("base")


def _rival(job: str, *arguments: object) -> Command:
    return [*WITH_TRAINERS, sys.executable, "-m", "benchmarks.baselines", job, *arguments]


def _ours(source: Path, output: Path, base: Path, read: Path) -> Contenders:
    """``read`` is the folder with most of the bytes."""
    command = convert(source, output, f"source.base={base}")
    return {"ckptflow": (read, command), "`history=false`": (read, [*command, "history=false"])}


def _title(what: str, base: Path) -> str:
    return f"{what}, {sum(p.stat().st_size for p in base.glob('*.safetensors')) / 1e9:.1f} GB"


def zero(folder: Path, options: Options) -> None:
    output, layers = options.in_memory, options.layers
    shards, base = _made("zero3", folder, layers=layers, world=2, steps=1)
    script = [*WITH_TRAINERS, sys.executable, shards / "zero_to_fp32.py", shards, output]
    commands = {
        **_ours(shards, output, base, read=shards),
        "zero_to_fp32.py": (shards, [*script, "--safe_serialization"]),
    }
    print_warm(_title("ZeRO-3", base), commands, options)


def dcp(folder: Path, options: Options) -> None:
    """Trainer keeps Adam's state in another folder, so neither side has that to pass over."""
    output, layers = options.in_memory, options.layers
    run, base = _made("trainer", folder, layers=layers, world=2)
    (shards,) = run.glob("*/pytorch_model_fsdp_0")
    commands = {
        **_ours(shards, output, base, read=shards),
        "dcp_to_torch_save": (shards, _rival("dcp", shards, output)),
    }
    print_warm(_title("FSDP", base), commands, options)


def lora(folder: Path, options: Options) -> None:
    """In bf16, so it takes more layers to be as large."""
    output, layers = options.in_memory, options.layers
    adapter, base = _made("lora", folder, layers=2 * layers + 3, rank=16)
    commands = {
        **_ours(adapter, output, base, read=base),
        "peft's merge_and_unload": (base, _rival("peft", adapter, output, base)),
    }
    print_warm(_title("LoRA of rank 16", base), commands, options)


def many_ranks(folder: Path, options: Options) -> None:
    """92,544 chunks of weights, in an index that also lists twice as many of Adam's."""
    measure([sys.executable, "-m", "benchmarks.many_ranks", folder])
    runs = [measure(flows("inspect", folder)) for _ in range(options.repeats)]
    print_table("A DCP of 128 ranks", {"`inspect`": runs})
