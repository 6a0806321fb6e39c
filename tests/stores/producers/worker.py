"""Import one producer, then make a checkpoint for each line of JSON on standard input."""

import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch.distributed as dist

from tests.stores.producers.kinds import ADAPTERS, KINDS, LIVE, QUANTISED
from tests.stores.producers.options import Options

FORK = multiprocessing.get_context("fork")


def as_rank(job, rank, world, meeting):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world), MASTER_PORT="0")
    dist.init_process_group("gloo", meeting, timedelta(minutes=10), world, rank)
    job()
    dist.barrier()


def succeed(jobs):
    """Run each job in a fresh process, and stop them all once one fails."""
    processes = [FORK.Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    running = processes
    while running and not any(process.exitcode for process in processes):
        multiprocessing.connection.wait([process.sentinel for process in running])
        running = [process for process in running if process.is_alive()]
    for process in processes:
        process.kill()
        process.join()
    return not any(process.exitcode for process in processes)


def make(producer, name, out, options):
    kind = KINDS[name]
    job = partial(getattr(producer, kind.function), out, options, **kind.arguments)
    if name in ADAPTERS | LIVE | QUANTISED:
        return succeed([job])
    with tempfile.TemporaryDirectory() as scratch:
        meeting, world = f"file://{scratch}/meeting", options.world
        return succeed([partial(as_rank, job, rank, world, meeting) for rank in range(world)])


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the trainers print goes to the log
    producer = importlib.import_module(f"tests.stores.producers.{sys.argv[1]}")
    for line in sys.stdin:
        order = json.loads(line)
        made = make(producer, order["kind"], Path(order["out"]), Options(**order["options"]))
        print("made" if made else "failed", file=replies, flush=True)


if __name__ == "__main__":
    main()
