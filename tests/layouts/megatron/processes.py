"""One process for each rank of megatron-core. They all import this, so it imports little."""

import importlib
import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch

JUDGES = Path(__file__).parents[3] / ".judges"

# Ranks are forked from one process that has imported Megatron, which takes seconds.
_CONTEXT = multiprocessing.get_context("forkserver")


class Split(NamedTuple):
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    etp: int | None = None
    pipeline: str | None = None

    @property
    def world(self):
        return self.pp * max(self.tp, self.ep * (self.etp or self.tp))

    @property
    def settings(self):
        """For ``ckptflow.convert``, which counts the virtual stages of a pipeline itself."""
        given = {k: v for k, v in self._asdict().items() if v != self._field_defaults[k]}
        return {k: v for k, v in given.items() if not (k == "vpp" and self.pipeline)}

    def __str__(self):
        return "_".join(f"{key}{value}" for key, value in self.settings.items()) or "tp1"


def _rank(module, number, split, jobs, scratch):
    try:
        importlib.import_module(module).main(number, split, jobs, scratch)
    except BaseException:  # torch's CheckpointException is no Exception
        (scratch / f"{number}.error").write_text(traceback.format_exc())
        raise SystemExit(1) from None


def run(split, jobs, module="tests.layouts.megatron.rank"):
    """Run each (function of the module, arguments) on every rank. For each, what ranks returned."""
    _CONTEXT.set_forkserver_preload([module])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ranks = [
            _CONTEXT.Process(target=_rank, args=(module, number, split, jobs, scratch))
            for number in range(split.world)
        ]
        for process in ranks:
            process.start()
        try:
            while not any(p.exitcode for p in ranks) and (
                running := [p.sentinel for p in ranks if p.exitcode is None]
            ):
                wait(running)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        if any(process.exitcode for process in ranks):
            errors = sorted(scratch.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
            raise RuntimeError(errors[0].read_text() if errors else "A rank was killed.")
        results = [torch.load(scratch / f"{number}.pt") for number in range(split.world)]
    return [[value for value in job if value is not None] for job in zip(*results, strict=True)]


@contextmanager
def with_transformer_engine(release, module="tests.layouts.megatron.te_rank", packages=()):
    """Gives a ``run`` for the module in that megatron-core. It has a fork server of its own."""
    folders = [JUDGES / name for name in ("transformer-engine", *packages)]
    if release != version("megatron-core"):
        folders.append(JUDGES / f"megatron-core-{release}")
    assert all(map(Path.is_dir, folders)), f"Run `make environments` to install {folders}."
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, _set_te_path, [folders]) as process:
        yield lambda split, jobs: process.submit(run, split, jobs, module).result()


def _set_te_path(folders):
    os.environ["TE_PATH"] = os.pathsep.join(map(str, folders))
