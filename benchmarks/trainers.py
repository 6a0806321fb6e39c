"""Shards and adapters from the real trainers, beside the tools that those come with."""

import json
import sys
from pathlib import Path

from benchmarks.commands import Command, convert
from benchmarks.measure import measure

ROOT = Path(__file__).parents[1]
WITH_TRAINERS = ["env", f"PYTHONPATH={ROOT}:{ROOT / '.judges/trainers'}", "DS_ACCELERATOR=cpu"]
Contenders = dict[str, tuple[Path, Command]]
# TinyLlama's width. A layer has 44 M parameters, and the embedding and head 131 M together.
_SIZES = {"hidden": 2048, "ffn": 5632, "heads": 32, "kv_heads": 4, "vocab": 32000}


def _made(kind: str, folder: Path, **options: object) -> tuple[Path, Path]:
    """A checkpoint and its base, from the producers of the tests."""
    folder.mkdir()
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


def zero(folder: Path, output: Path, layers: int) -> tuple[str, Contenders]:
    shards, base = _made("zero3", folder, layers=layers, world=2, steps=1)
    script = [*WITH_TRAINERS, sys.executable, shards / "zero_to_fp32.py", shards, output]
    return _title("ZeRO-3", base), {
        **_ours(shards, output, base, read=shards),
        "zero_to_fp32.py": (shards, [*script, "--safe_serialization"]),
    }


def dcp(folder: Path, output: Path, layers: int) -> tuple[str, Contenders]:
    """Trainer keeps Adam's state in another folder, so neither side has that to pass over."""
    run, base = _made("trainer", folder, layers=layers, world=2)
    (shards,) = run.glob("*/pytorch_model_fsdp_0")
    return _title("FSDP", base), {
        **_ours(shards, output, base, read=shards),
        "dcp_to_torch_save": (shards, _rival("dcp", shards, output)),
    }


def lora(folder: Path, output: Path, layers: int) -> tuple[str, Contenders]:
    """In bf16, so it takes more layers to be as large."""
    adapter, base = _made("lora", folder, layers=2 * layers + 3, rank=16)
    return _title("LoRA of rank 16", base), {
        **_ours(adapter, output, base, read=base),
        "peft's merge_and_unload": (base, _rival("peft", adapter, output, base)),
    }


SECTIONS = {"zero": zero, "dcp": dcp, "lora": lora}
