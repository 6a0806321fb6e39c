"""What every section of the benchmark is given."""

from pathlib import Path
from typing import NamedTuple


class Options(NamedTuple):
    in_memory: Path  # an output's place, in tmpfs
    repeats: int
    baseline: str  # a Python that has transformers 4.47.1
    layers: int  # of the trainers' models
