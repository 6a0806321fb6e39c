"""Arguments, exit codes and signals, the same for every command."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ckptflow.base.errors import CkptflowError, one_of
from ckptflow.plugin_loader import load_plugins
from ckptflow.source.settings import Source
from ckptflow.storage import user_place
from flows.cli import results, terminal
from tasks import meter

_FOR_READING = (
    "base", "skip", "from_base", "ignore", "treat_as", "override", "dequantize", "stream",
    "state_dict", "average",
)  # fmt: skip


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: --"):
            message += ". Settings are written key=value, such as target.dtype=bf16."
        terminal.answer({"error": results.error_document(CkptflowError(message))})
        super().error(message)


def _config_option() -> argparse.ArgumentParser:
    option = _Parser(add_help=False, allow_abbrev=False)
    option.add_argument(
        "-cd",
        "--config-dir",
        type=lambda text: Path(user_place(text)),
        default=os.environ.get("CKPTFLOW_CONFIG_DIR") or None,
        metavar="DIR",
        help="your own configs and plugins; by default $CKPTFLOW_CONFIG_DIR",
    )
    return option


def config_dir() -> Path | None:
    """Return --config-dir before the rest is parsed, so that --help can list what is in it."""
    folder: Path | None = _config_option().parse_known_args()[0].config_dir
    return folder


def parser(
    name: str, description: str | None, *paths: str, reports: bool = True
) -> argparse.ArgumentParser:
    """Return the argument parser of the command ``name``.

    ``paths`` names its positional path arguments, and ``reports`` adds --json and --quiet.
    """
    result = _Parser(
        prog=f"ckptflow {name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        parents=[_config_option()],
    )
    for path in paths:
        result.add_argument(
            path, metavar=path.upper(), help="a folder, a file, s3://... or hf://..."
        )
    result.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    if reports:
        result.add_argument("--json", action="store_true", help="print one JSON document")
        result.add_argument("-q", "--quiet", action="store_true", help="print only errors")
    return result


def parse(arguments: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line, and load the plugins."""
    parsed = arguments.parse_intermixed_args()
    terminal.mode.quiet = getattr(parsed, "quiet", False)
    # A missing folder is an error only for the commands that take configs from it.
    load_plugins(parsed.config_dir if parsed.config_dir and parsed.config_dir.is_dir() else None)
    return parsed


def parse_source(path: str, arguments: argparse.Namespace, command: str) -> Source:
    """Return the source of a command that only reads, with its ``model`` and ``source`` keys."""
    if not arguments.overrides:
        return Source(path=path)
    from flows.cli import config, job  # Hydra is slow to import

    source_prefixes = (*(f"source.{name}=" for name in _FOR_READING), "source.override.")
    others = [each for each in arguments.overrides if not each.startswith(source_prefixes)]
    config.require_only(others, command, "model")
    resolved = config.compose(arguments.overrides, arguments.config_dir)
    settings = {name: resolved["source"][name] for name in _FOR_READING}
    return Source(path=path, settings=job.model_settings_in(resolved["model"]), **settings)


def take_server_keys(overrides: list[str]) -> tuple[int | None, bool, list[str]]:
    """Return the values of ``port`` and ``auth``, and the remaining overrides."""
    server_keys = dict(
        each.split("=", 1) for each in overrides if each.startswith(("port=", "auth="))
    )
    port, auth = server_keys.get("port"), server_keys.get("auth", "false").lower()
    if port is not None and not (port.isdecimal() and 0 < int(port) < 65536):
        raise CkptflowError(f"port={port} is not a port number.")
    one_of("auth", auth, ("true", "false"))
    others = [each for each in overrides if not each.startswith(("port=", "auth="))]
    return int(port) if port else None, auth == "true", others


def _interrupt(*_: object) -> None:
    meter.interrupted.set()
    raise KeyboardInterrupt


def run(command: Callable[[], int], trouble: int = 1) -> NoReturn:
    """Run a command and exit with its status, or with the status ``trouble`` if it raises.

    A user's mistake gets a few lines and no traceback.
    """
    terminal.mode.json = "--json" in sys.argv
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # a signal that nohup ignores stays ignored
            signal.signal(number, _interrupt)
    try:
        status = command()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except (Exception, KeyboardInterrupt) as error:
        status = _report(error, trouble)
    if meter.history_is_lost.is_set():  # Prefect would wait at exit to send what it has queued
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def _report(error: BaseException, error_status: int) -> int:
    """Print the error that ended a command, and return the exit status."""
    # A library that is being imported may turn Ctrl-C into an error of its own.
    if isinstance(error, KeyboardInterrupt) or meter.interrupted.is_set():
        terminal.answer({"error": results.error_document(KeyboardInterrupt())})
        return 128 + signal.SIGINT
    if not isinstance(error, CkptflowError | OSError):
        traceback.print_exc()
    terminal.fail(error)
    terminal.answer({"error": results.error_document(error)})
    return error_status
