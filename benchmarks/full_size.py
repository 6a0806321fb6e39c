"""``upload URL`` puts DeepSeek-V3's headers into SeaweedFS; ``plan KEY=VALUE...`` plans a job."""

import os
import resource
import sys
import time

import httpx

from ckptflow import containers, conversion, steps
from ckptflow.base.runner import no_tick
from ckptflow.base.units import show_size
from ckptflow.output import slabs
from ckptflow.output.plan import split_tp
from ckptflow.output.settings import make_target
from ckptflow.report.words import estimate_memory
from ckptflow.sample import random_model
from ckptflow.storage.s3.uploads import part_size
from flows.cli import config
from flows.cli.job import job_of, model_settings_in


def upload(url: str) -> None:
    """Write each file's header and its last byte. SeaweedFS reads the rest as zeros."""
    target = make_target("hf", dtype="bfloat16", max_shard_size="10GB")
    settings = model_settings_in(config.compose(["model=deepseek_v3"])["model"])
    plan = split_tp(random_model(settings, target), target)
    folder = f"{os.environ['SEAWEEDFS_FILER']}/buckets/{url.removeprefix('s3://')}"
    with httpx.Client(base_url=folder, trust_env=False, timeout=60) as filer:
        for name, content in plan.small_files.items():
            filer.put(name, content=content).raise_for_status()
        for file in plan.weights:
            header, last = next(containers.frame(file)), {"offset": plan.sizes[file.name] - 1}
            assert isinstance(header, bytes)
            filer.put(file.name, content=header).raise_for_status()
            filer.put(file.name, content=b"\0", params=last).raise_for_status()


def plan_jobs(keys: list[str]) -> None:
    """Do all that comes before the first byte of weights: begin the uploads, and divide them."""
    started = time.perf_counter()
    planned = conversion.dry_run(job_of(config.compose(keys)).request)
    plan, largest = planned.plan, max(planned.plan.sizes.values())
    with planned.destination.locked():  # leaving it aborts the uploads
        jobs = slabs.jobs_of(plan, steps.stage(planned.destination, plan), steps.save, no_tick)
        seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(
        f"{show_size(plan.nbytes)} in {len(plan.weights):,} files. The largest has "
        f"{show_size(largest)}, in {-(-largest // part_size(largest)):,} parts. {len(jobs):,} "
        f"slabs of up to {show_size(max(job.nbytes for job in jobs))}. Planned in {seconds:.1f} s "
        f"and {peak} MiB; a dry run says {estimate_memory(plan, planned.folder, 2) >> 20} MiB."
    )


if __name__ == "__main__":
    if sys.argv[1] == "upload":
        upload(sys.argv[2])
    else:
        plan_jobs(sys.argv[2:])
