"""Arguments, exit codes and signals, the same for every command."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ckptflow.base.errors import CkptflowError
from ckptflow.source.settings import Source
from ckptflow.storage import user_place
from flows.cli import terminal

_FOR_READING = ("base", "skip", "dequantize", "stream")


def parser(name: str, description: str | None, *paths: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        prog=f"ckptflow {name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for path in paths:
        result.add_argument(
            path, metavar=path.upper(), help="a folder, a file, s3://... or hf://..."
        )
    result.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    result.add_argument(
        "-cd",
        "--config-dir",
        type=lambda text: Path(user_place(text)),
        metavar="DIR",
        help="your own configs",
    )
    return result


def parse(arguments: argparse.ArgumentParser) -> argparse.Namespace:
    return arguments.parse_intermixed_args()


def source_of(path: str, arguments: argparse.Namespace, command: str) -> Source:
    """With what ``model`` and some ``source`` keys say. Hydra is imported only if needed."""
    if not arguments.overrides:
        return Source(path=path)
    from flows.cli import config, job

    taken = tuple(f"source.{name}=" for name in _FOR_READING)
    others = [each for each in arguments.overrides if not each.startswith(taken)]
    config.require_only(others, command, "model")
    resolved = config.compose(arguments.overrides, arguments.config_dir)
    settings = {name: resolved["source"][name] for name in _FOR_READING}
    return Source(path=path, facts=job.facts_in(resolved["model"]), **settings)


def take_port(overrides: list[str]) -> tuple[int | None, list[str]]:
    ports = [each.removeprefix("port=") for each in overrides if each.startswith("port=")]
    if ports and not (ports[-1].isdecimal() and 0 < int(ports[-1]) < 65536):
        raise CkptflowError(f"port={ports[-1]} is not a port number.")
    return int(ports[-1]) if ports else None, [o for o in overrides if not o.startswith("port=")]


def run(command: Callable[[], int], trouble: int = 1) -> NoReturn:
    """Run a command and exit. A user's mistake gets a few lines and no traceback."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(number, signal.default_int_handler)
    try:
        status = command()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except (CkptflowError, OSError) as error:
        terminal.fail(error)
        status = trouble
    except Exception as error:
        traceback.print_exc()
        terminal.fail(error)
        status = trouble
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    sys.exit(status)
