"""Ask for checkpoints from the process of the tests, which never imports a trainer."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from tests.stores.producers.kinds import KINDS, TORCH_ALONE
from tests.stores.producers.options import Options

ROOT = Path(__file__).parents[3]
TRAINERS = ROOT / ".judges/trainers"
ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",  # ranks are forked, which a pool of threads does not survive
    "PYTHONWARNINGS": "ignore",
    "TORCHDYNAMO_DISABLE": "1",
    "TQDM_DISABLE": "1",
    "VERL_LOGGING_LEVEL": "ERROR",
}


class Made(NamedTuple):
    ckpt: Path
    hf: Path
    base: Path
    hf16: Path


class Workshop(ExitStack):
    """Keeps a worker for each library: their imports are slow, and some exclude each other."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.workers, self.made = folder, {}, {}

    def make(self, kind, **options):
        order = {"kind": kind, "options": asdict(Options(**options))}
        key = json.dumps(order, sort_keys=True, default=str)
        if key not in self.made:
            out = self.folder / str(len(list(self.folder.glob("*/")))) / kind
            out.mkdir(parents=True)
            worker = self._worker(kind)
            print(json.dumps(order | {"out": out}, default=str), file=worker.stdin, flush=True)
            assert worker.stdout.readline() == "made\n", self._log(kind).read_text()[-6000:]
            self.made[key] = Made(*(out / name for name in Made._fields))
        return self.made[key]

    def _log(self, kind):
        return self.folder / f"{KINDS[kind].module}.log"

    def _worker(self, kind):
        module = KINDS[kind].module
        if module not in self.workers:
            environment = os.environ | ENVIRONMENT
            if kind not in TORCH_ALONE:
                assert TRAINERS.exists(), f"{kind} needs `make .judges/trainers/installed`."
                environment["PYTHONPATH"] = str(TRAINERS)
            worker = subprocess.Popen(
                [sys.executable, "-m", "tests.stores.producers.worker", module],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.enter_context(self._log(kind).open("w")),
                text=True,
            )
            self.workers[module] = self.enter_context(worker)
        return self.workers[module]


if __name__ == "__main__":  # KIND FOLDER OPTIONS, for the benchmark
    with Workshop(Path(sys.argv[2])) as workshop:
        workshop.make(sys.argv[1], **json.loads(sys.argv[3]))
