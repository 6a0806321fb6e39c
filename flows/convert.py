"""Convert a checkpoint to another layout, and prove that it is the same model.

  python -m flows.convert model=llama13b target=megatron_tp4
  python -m flows.convert source.path=hf://org/name target=megatron target.tp=2 target.pp=2
  python -m flows.convert source.path=runs/exp1 source.base=base_model target=hf
  python -m flows.convert --multirun model=tiny target=megatron_tp2,megatron_tp4

What to read
  source.path=PATH       a folder, a file, s3://bucket/prefix, or hf://org/name[@revision]
  source.stream=true     read hf:// weights by ranges, and download none
  model=NAME             a preset: the default source, and the facts that files leave out
  model.KEY=VALUE        one such fact, such as model.num_heads or model.vocab_size
  source=NAME            the layout to take, where a folder holds more than one
  source.base=PATH       the model that it was trained from: gives the config and tokenizer it lacks
  source.tokenizer=PATH  where to take the tokenizer from

What to write
  target=NAME            the layout (default: hf)
  target.tp, .pp, .vpp, .ep              parallel sizes; for meta, tp is the shard count
  target.norms=te|local                  Megatron's two norm namings
  target.iteration=N                     Megatron: write iter_N in place of release
  target.shards=N, .max_shard_size=5GB   Hugging Face sharding
  target.dtype=keep|float32|float16|bfloat16
  output.path=DIR        or s3://bucket/prefix; default: outputs/<model>/<target>
  output.overwrite=true  replace a different conversion, once the new one is verified

How
  verify=exact|logits|none   bit for bit (default); plus a forward pass; checksums only
  dry_run=true               print the plan and the disk needed, and write nothing
  runner=threads|dask
  history=false              run with no Prefect: no history, retries or resuming

An interrupted run goes on where it stopped when the same command is given again.
Every key is in docs/configuration.md.
"""

import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from omegaconf import OmegaConf

from ckptflow import conversion
from ckptflow.base.errors import CkptflowError, TransientError, can_pass
from ckptflow.base.runner import Runner
from ckptflow.checks import published
from ckptflow.conversion import Outcome
from ckptflow.output.outline import outline_of
from ckptflow.output.settings import Request
from ckptflow.report import words
from ckptflow.source import hub
from ckptflow.storage import short_path
from flows.cli import command, config, terminal
from flows.cli.job import Job, job_of
from flows.history import recording


def show_plan(request: Request) -> None:
    source = hub.fetch(replace(conversion.for_its_target(request).source, stream=True))
    request = replace(request, source=source)
    planned = conversion.Conversion(request, Runner(), conversion.read(source))
    plan, free = planned.plan, planned.destination.free_bytes()
    plan = replace(plan, source=replace(plan.source, path=source.hub or plan.source.path))
    terminal.show(words.dry_run(plan, planned.folder, free, planned.launch_flags))
    terminal.say("Dry run: nothing was written.")


def rehearse(request: Request) -> None:
    """Meet the mistakes that headers can show before waiting for a server. It plans nothing."""
    try:
        if hub.is_remote(request.source):
            return
        source = conversion.read(conversion.for_its_target(request).source).description
        outline = outline_of(source, request.target)
        folder = conversion.output_folder(request, source)
        if not folder.storage.destination(str(folder)).is_half_published():
            published.same_conversion_in(folder, outline, request.overwrite)
    except (OSError, TransientError) as error:
        if not can_pass(error):  # the flow tries again where that may help
            raise


def run_without_history(config: dict[str, Any]) -> Outcome | BaseException:
    try:
        job = job_of(config)
        return conversion.convert(job.request, Runner(job.runner.workers, terminal.Progress))
    except (CkptflowError, OSError) as error:
        return error


def show_result(result: Outcome | BaseException, started: float, log: Path | None = None) -> bool:
    """Whether it failed."""
    if isinstance(result, BaseException):
        terminal.fail(result, log)
        return True
    where = f"; log in {short_path(log)}" if log else ""
    terminal.show([*words.summary(*result), ("Time", f"{time.monotonic() - started:.1f} s{where}")])
    return False


def convert() -> int:
    started = time.monotonic()
    parser = command.parser("convert", __doc__ + config.choices_text("target", "source", "model"))
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="sweep comma-separated values"
    )
    parser.add_argument("--cfg", nargs="?", const="job", help="print the resolved config and stop")
    arguments = command.parse(parser)
    sweep = config.sweep(arguments.overrides) if arguments.multirun else [arguments.overrides]
    configs = [config.compose(overrides, arguments.config_dir) for overrides in sweep]
    if arguments.cfg:
        print("---\n".join(map(OmegaConf.to_yaml, configs)), end="")
        return 0
    jobs: list[Job] = []
    failures = 0
    for resolved in configs:
        try:
            job = job_of(resolved)
            if job.dry_run:
                show_plan(job.request)
            elif resolved["history"]:
                rehearse(job.request)
                jobs.append(job)
            else:
                failures += show_result(run_without_history(resolved), started)
                started = time.monotonic()
        except (CkptflowError, OSError) as error:
            terminal.fail(error)
            failures += 1
    if jobs:
        with recording.recorded_runs(
            jobs[0].name, [job.request.source.path for job in jobs]
        ) as log:
            from flows.history.pipelines import run_job

            for job in jobs:
                failures += show_result(run_job(job.config), started, log)
                started = time.monotonic()
    return int(failures > 0)


def main() -> None:
    command.run(convert)


if __name__ == "__main__":
    main()
