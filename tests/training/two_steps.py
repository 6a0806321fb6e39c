"""``OUTPUT RUN``: trains an output of ckptflow for two steps in Megatron-LM's loop, on a CPU."""

import json
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from tests.layouts.megatron.processes import Split, with_transformer_engine

TEXT = (
    "A checkpoint holds the weights of a model, and a layout says how they are named and split. "
    "The same weights can lie in many layouts, and each must give the same answers as the others."
)
# None of these flags describes the model.
CPU_FLAGS = (
    "--distributed-backend gloo", "--no-gradient-accumulation-fusion", "--no-rope-fusion",
    "--no-masked-softmax-fusion", "--no-one-logger", "--num-workers 0", "--dsa-kernel-backend none",
)  # fmt: skip
# Two steps, a checkpoint, and then one more forward pass.
RUN_FLAGS = (
    "--micro-batch-size 2", "--mock-data", "--train-iters 2", "--save-interval 2",
    "--no-save-optim", "--eval-interval 10", "--eval-iters 1",
)  # fmt: skip


class Run(NamedTuple):
    first: dict  # the samples and losses before any step
    last: dict  # the same after two steps
    passes: int


@contextmanager
def training_loop():
    """Gives ``train(output, folder, split, *flags)``, which uses the output's printed flags."""
    with with_transformer_engine("0.21.0", "tests.training.loop") as run:

        def train(output, folder, split=Split(), *own, length=32, rate=1e-2, text=""):  # noqa: B008
            data = (f"--seq-length {length}", f"--lr {rate}", f"--save {shlex.quote(str(folder))}")
            flags = [*output.manifest["launch_flags"], *CPU_FLAGS, *RUN_FLAGS, *data, *own]
            job = ("train", {"flags": shlex.split(" ".join(flags)), "text": text})
            ((passes, *_),) = run(split, [job])
            return Run(passes[0], passes[-1], len(passes))

        yield train


if __name__ == "__main__":
    start, folder = (Path(path).resolve() for path in sys.argv[1:])
    output = SimpleNamespace(manifest=json.loads((start / "conversion.json").read_text()))
    with training_loop() as train:
        run = train(output, folder, rate=1e-4, text=TEXT)
    before, after = (each["losses"][0].mean() for each in (run.first, run.last))
    print(f"The text's loss went from {before:.3f} to {after:.3f}. The checkpoint is in {folder}.")
