import shlex
from typing import NamedTuple

import pytest
import torch

from tests.layouts.megatron.processes import Split, with_transformer_engine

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


@pytest.fixture(autouse=True)
def _one_thread():
    """Tests run side by side, one to a core, where torch's idle threads would spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def train():
    """``train(output, folder, split, *flags)`` starts the loop with the output's printed flags."""
    with with_transformer_engine("0.21.0", "tests.training.loop") as run:

        def start(output, folder, split=Split(), *own, length=32, rate=1e-2, text=""):  # noqa: B008
            data = (f"--seq-length {length}", f"--lr {rate}", f"--save {shlex.quote(str(folder))}")
            flags = [*output.manifest["launch_flags"], *CPU_FLAGS, *RUN_FLAGS, *data, *own]
            job = ("train", {"flags": shlex.split(" ".join(flags)), "text": text})
            ((passes, *_),) = run(split, [job])
            return Run(passes[0], passes[-1], len(passes))

        yield start
