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


def logits(program, folder, tokens):
    output = folder.with_name("logits.bin")
    run(program, folder / "model.gguf", output, *tokens.tolist(), cwd=HOME / "bin")
    return torch.from_numpy(np.fromfile(output, np.float32)).reshape(len(tokens), -1)


def ids(folder, text):
    (file := folder.with_name("text.txt")).write_bytes(text.encode())
    flags = ("--ids", "--no-escape", "--log-disable")
    return json.loads(run("llama-tokenize", "-m", folder / "model.gguf", "-f", file, *flags))
