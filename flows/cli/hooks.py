"""Runs the user's command after a job. Its arguments may hold secrets, so they are never shown."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import IO

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, HookError, StoppedError
from ckptflow.base.runner import Runner, Tick
from ckptflow.conversion import Outcome
from ckptflow.layouts.checkpoint import MANIFEST
from ckptflow.output.manifest import manifest_bytes, read_manifest
from flows.cli import terminal
from flows.cli.results import Result

Log = Callable[[str], None]
_SHOWN_BYTES = 32 << 10  # of the end of a command's output
_SHORTEST_SECRET = 8  # so that ordinary words and flags stay readable


def run_hooks(result: Result, runner: Runner, log: Log) -> None:
    """Run the hooks that a job's end calls for, once. A failed success hook fails the job."""
    if result.hooks_ran or result.config["dry_run"]:
        return
    result.hooks_ran = True
    if result.outcome and result.hooks.on_success:
        try:
            _run_unless_done(result, result.outcome, runner, log)
        except (CkptflowError, OSError) as error:
            result.error = error
    if result.error and result.hooks.on_failure and not isinstance(result.error, StoppedError):
        try:
            runner.call(on_failure, result, log, runner.tick)
        except CkptflowError as error:  # the job's own error is the one to report
            terminal.warn(str(error))


def _run_unless_done(result: Result, outcome: Outcome, runner: Runner, log: Log) -> None:
    """Run the success hook unless the manifest records it, and then record it there."""
    folder = outcome.path
    destination = folder.storage.destination(str(folder))
    if outcome.manifest.success_hook_ran:
        return
    with destination.locked():  # another run may have come this far too
        if read_manifest(folder).success_hook_ran:
            return
        runner.call(on_success, result, log, runner.tick)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        result.outcome = outcome._replace(manifest=replace(outcome.manifest, success_hook_ran=now))
        folder.storage.forget()
        if (folder / MANIFEST).is_file():  # the hook may have moved the output away
            stored = replace(read_manifest(folder), success_hook_ran=now)
            destination.replace_file(MANIFEST, manifest_bytes(stored))


def on_success(result: Result, log: Log, tick: Tick) -> None:
    """Run hooks.on_success."""
    if problem := _run(result.hooks.on_success or [], result, log, tick):
        raise HookError(
            f"hooks.on_success {problem}. The output stays, and the next run tries the hook again."
        )


def on_failure(result: Result, log: Log, tick: Tick) -> None:
    """Run hooks.on_failure."""
    if problem := _run(result.hooks.on_failure or [], result, log, tick):
        raise HookError(f"hooks.on_failure {problem}.")


def _run(command: list[str], result: Result, log: Log, tick: Tick) -> str:
    """Run a command on the job's JSON result, and log its output. Return what went wrong, or ""."""
    # With files, a command that reads nothing, or leaves a child running, blocks no pipe.
    with tempfile.TemporaryFile("w+") as document, tempfile.TemporaryFile() as output:
        print(terminal.format_json(result.ended().to_json()), file=document)
        document.seek(0)
        try:
            process = subprocess.Popen(
                command, stdin=document, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            return f"cannot be started ({error.strerror})"
        try:
            status = _wait(process, result.hooks.timeout, tick)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            for line in _read_output(output, command).splitlines():
                log(line)
    if status is None:
        return f"was killed after hooks.timeout={result.hooks.timeout:g} s"
    return f"ended with status {status}" if status else ""


def _wait(process: subprocess.Popen[bytes], timeout: float, tick: Tick) -> int | None:
    """Return the exit status, or None once the time is up."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(0.1)
        tick(0)  # raises if the run was asked to stop
    return None


def _read_output(output: IO[bytes], command: list[str]) -> str:
    """Return the end of a command's output, with *** where it repeats one of its arguments."""
    size = output.seek(0, os.SEEK_END)
    output.seek(max(size - _SHOWN_BYTES, 0))
    text = output.read(_SHOWN_BYTES).decode(errors="replace")
    if size > _SHOWN_BYTES:  # its first line may begin in the middle of a secret
        text = "...\n" + text.partition("\n")[2]
    arguments = command[1:]
    # As in --token=VALUE, "Authorization: Bearer VALUE" and a URL's last part.
    values = (
        re.split(r"[=:\s/]", argument)[-1] for argument in arguments if len(argument.split()) < 4
    )
    secrets = {each for each in (*arguments, *values) if len(each) >= _SHORTEST_SECRET}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
