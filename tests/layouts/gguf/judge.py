"""The real llama.cpp."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import torch

from tests.flows.harness import ROOT

HOME = ROOT / ".judges/llama.cpp"
ENVIRONMENT = {"GGML_NO_BACKTRACE": "1", "PATH": f"{HOME / 'bin'}:{os.environ['PATH']}"}


def run(*command, **options):
    assert HOME.exists(), "These tests need `make .judges/llama.cpp/bin/llama-quantize`."
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=300,
        **options,
    )
    assert done.returncode == 0, done.stderr[-3000:].decode(errors="replace")
    return done.stdout.decode()


def build(folder):
    source, libraries = Path(__file__).with_name("logits.c"), HOME / "lib"
    linked = (f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-Wl,--allow-shlib-undefined")
    flags = (f"-I{HOME / 'include'}", *linked, "-lllama", "-lggml")
    subprocess.run(["cc", source, "-o", folder / "logits", *flags], check=True)
    return folder / "logits"


def run_each(program, files, tokens, scratch):
    """Return each file's logits, or None if llama.cpp cannot run it, and the errors it logged."""
    outputs = [scratch / f"logits-{number}.bin" for number in range(len(files))]
    pairs = (path for pair in zip(files, outputs, strict=True) for path in pair)
    errors = run(program, ",".join(map(str, tokens.tolist())), *pairs, cwd=HOME / "bin")
    return [_take_logits(path, len(tokens)) if path.exists() else None for path in outputs], errors


def _take_logits(path, positions):
    found = torch.from_numpy(np.fromfile(path, np.float32)).view(positions, -1)
    path.unlink()
    return found


def logits(program, folder, tokens):
    (found,), errors = run_each(program, [folder / "model.gguf"], tokens, folder.parent)
    assert found is not None, errors
    return found


def embedding(program, folder, tokens):
    """Return the embedding of these tokens, pooled as the file says."""
    output, listed = folder.with_name("embedding.bin"), ",".join(map(str, tokens.tolist()))
    run("env", "POOLED=1", program, listed, folder / "model.gguf", output, cwd=HOME / "bin")
    return torch.from_numpy(np.fromfile(output, np.float32))


def ids(folder, text):
    (file := folder.with_name("text.txt")).write_bytes(text.encode())
    flags = ("--ids", "--no-escape", "--log-disable")
    return json.loads(run("llama-tokenize", "-m", folder / "model.gguf", "-f", file, *flags))
