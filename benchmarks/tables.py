"""Times commands side by side, and prints them as a table."""

import shutil
import statistics
from pathlib import Path

from benchmarks.commands import Command, standing_server
from benchmarks.measure import Measurement, drop_from_cache, load_into_cache, measure
from benchmarks.options import Options

COPY = "cp + cmp"
Contenders = dict[str, tuple[Path, Command]]  # by name: the folder that it reads, and the command
Runs = dict[str, list[Measurement]]


def side_by_side(commands: Contenders, output: Path, repeats: int, cold: bool = False) -> Runs:
    """Rounds of every command, forwards and backwards, so that slow spells fall on all alike."""
    runs: Runs = {name: [] for name in commands}
    order = list(commands)
    for _ in range(repeats):
        for name in order:
            source, command = commands[name]
            (drop_from_cache if cold else load_into_cache)(source)
            shutil.rmtree(output, ignore_errors=True)
            synced = ["sh", "-c", '"$@" && sync', "sh", *command]
            runs[name].append(measure(synced if cold else command))
        order.reverse()
    shutil.rmtree(output)
    return runs


def print_warm(title: str, commands: Contenders, options: Options) -> None:
    with standing_server():
        print_table(title, side_by_side(commands, options.in_memory, options.repeats))


def print_cold(title: str, commands: Contenders, output: Path, options: Options) -> None:
    with standing_server():
        print_table(title, side_by_side(commands, output, options.repeats, cold=True))


def print_table(title: str, runs: Runs) -> None:
    medians = {name: statistics.median(run.seconds for run in runs[name]) for name in runs}
    header = [title, "Seconds", "Peak MiB", *([f"Over {COPY}"] if COPY in runs else [])]
    rows = [header, ["---", *["--:"] * (len(header) - 1)]]
    for name, each in runs.items():
        times, peak = sorted(run.seconds for run in each), max(run.peak_mib for run in each)
        spread = f"{medians[name]:.1f} ({times[0]:.1f} to {times[-1]:.1f})"
        rows.append([name, spread, f"{peak:,.0f}"])
        if COPY in runs:
            rows[-1].append(f"{medians[name] / medians[COPY]:.2f}")
    print("".join(f"\n| {' | '.join(row)} |" for row in rows), flush=True)
