"""Quantising and averaging: each core's speed, and whole commands beside llm-compressor."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.commands import ROOT, convert, flows
from benchmarks.measure import load_into_cache, measure
from benchmarks.options import Options
from benchmarks.tables import Contenders, print_warm

_LLM_COMPRESSOR = """
import sys
from llmcompressor import model_free_ptq
ignore = ["lm_head", "model.embed_tokens"]
model_free_ptq(*sys.argv[1:], scheme="FP8_BLOCK", ignore=ignore, max_workers=2, device="cpu")
"""


def _qwen3(folder: Path, layers: int) -> Path:
    keys = ("model=qwen3_8b", f"model.num_layers={layers}", "model.vocab_size=8192")
    measure(flows("sample", *keys, f"output.path={folder}"))
    return folder


def quantize(work: Path, options: Options) -> None:
    source, encoded, output = _qwen3(work / "bf16", 11), work / "fp8", options.in_memory
    measure(convert(source, encoded, "target.quantize=fp8", "history=false"))
    for folder in (source, encoded):
        load_into_cache(folder)
    subprocess.run([sys.executable, "-m", __name__, source, encoded], check=True)
    rival = [ROOT / ".venv-llm-compressor/bin/python", "-c", _LLM_COMPRESSOR, source, output]
    commands: Contenders = {
        "to FP8": (source, convert(source, output, "target.quantize=fp8")),
        "llm-compressor's `model_free_ptq` to FP8": (source, rival),
        "to INT4": (source, convert(source, output, "target.quantize=int4")),
        "to Q8_0": (source, convert(source, output, "target=gguf", "target.quantize=q8_0")),
        "FP8 to bf16": (encoded, convert(encoded, output, "source.dequantize=true")),
    }
    print_warm("Quantising", commands, options)


def average(work: Path, options: Options) -> None:
    run, output = work / "run", options.in_memory
    for step in range(8):
        _qwen3(run / f"step-{step}", 2)
    commands: Contenders = {
        f"the mean of {steps} steps": (run, convert(run, output, f"source.average={steps}"))
        for steps in (2, 8)
    }
    print_warm("Averaging", commands, options)


def _print_speed_of_one_core(floats: str, encoded: str) -> None:
    """Time reading and computing alone. This runs apart, so that the benchmark stays small."""
    from ckptflow import conversion
    from ckptflow.quantization.selection import WEIGHT_FORMATS
    from ckptflow.source.settings import Source
    from ckptflow.tensors.quantizing import encode
    from ckptflow.tensors.recipes import Tensor
    from ckptflow.tensors.stream import Reader

    def list_matrices(path: str) -> list[Tensor]:
        tensors = conversion.read(Source(path=path, dequantize=True)).tensors
        return [each for name, each in tensors.items() if "." in name and len(each.shape) == 2]

    def print_row(label: str, nbytes: int, tensors: list[Tensor]) -> None:
        with Reader() as reader:  # so that no import is timed
            reader.read(tensors[-1])
        started = time.process_time()
        with Reader() as reader:
            for tensor in tensors:
                for _ in reader.stream(tensor):
                    pass
        print(f"| {label} | {nbytes / (time.process_time() - started) / 1e6:.0f} |", flush=True)

    print("\n| One core | MB of input for each CPU second |\n|---|--:|")
    matrices = list_matrices(floats)
    count = sum(matrix.size for matrix in matrices)
    print_row("FP8 to bf16", count, list_matrices(encoded))
    for name, each in WEIGHT_FORMATS.items():
        bands = [band for matrix in matrices for band in encode(matrix, each.encoding, name)]
        print_row(f"bf16 to {name}", 2 * count, list(bands))


if __name__ == "__main__":
    _print_speed_of_one_core(*sys.argv[1:])
