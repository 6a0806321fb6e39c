"""One conversion, as the engine is asked for it."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from ckptflow.errors import CkptflowError
from ckptflow.families.base import Facts
from ckptflow.layouts import LAYOUTS
from ckptflow.model import Options
from ckptflow.units import parse_size

Level = Literal["none", "exact", "logits"]
LEVELS: tuple[Level, ...] = ("none", "exact", "logits")  # weakest first
SOURCES = ("auto", *dict.fromkeys(layout.source for layout in LAYOUTS.values()))
SLAB_BYTES = 512 << 20
REPLICA_TOLERANCE = 0.02  # Llama 3 70B's norms are reported to differ by up to 0.01 between shards

_CHOICES = {
    "dtype": ("keep", "float32", "float16", "bfloat16"),
    "norms": ("te", "local"),
    "embedding_split": ("vocab", "width"),
}


class Source(Struct, frozen=True, kw_only=True):
    path: str
    layout: str = "auto"
    tokenizer: str | None = None
    base: str | None = None
    facts: Facts = {}
    replica_tolerance: float = REPLICA_TOLERANCE
    checklist: bool = False
    hub: str | None = None  # hf://org/name@commit, once ``path`` is its place in the Hub cache
    unfetched: list[str] = []  # what else the Hub has there
    opaque: bool = False  # read it as a model of no known family, as an earlier conversion did

    def __post_init__(self) -> None:
        one_of("source", self.layout, (*SOURCES, *(n for n in LAYOUTS if n not in SOURCES)))
        if not isinstance(self.facts, dict) or not all(isinstance(key, str) for key in self.facts):
            raise CkptflowError(
                f"model must be a dict of facts, such as {{'num_heads': 40}}, "
                f"not {self.facts!r:.60}. Presets are for the commands."
            )
        if not isinstance(self.replica_tolerance, int | float) or not self.replica_tolerance >= 0:
            raise CkptflowError("source.replica_tolerance must be 0 or more.")


class Target(Struct, frozen=True):
    layout: str
    options: Options
    dtype: str


class Request(Struct, frozen=True, kw_only=True):
    source: Source
    target: Target
    output: str
    overwrite: bool = False
    verify: Level = "exact"
    slab_bytes: int = SLAB_BYTES
    config: dict[str, Any] = {}  # as the user's front end resolved it, for the manifest

    def __post_init__(self) -> None:
        one_of("verify", self.verify, LEVELS)


def one_of(key: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise CkptflowError(f"{key}={value} is not one of: {', '.join(choices)}.")


def make_target(layout: str, **settings: Any) -> Target:
    """A checked target from ``target.*`` settings; None means the default."""
    one_of("target", layout, tuple(LAYOUTS))
    accepted = LAYOUTS[layout].settings
    given = {key: value for key, value in settings.items() if value is not None}
    for key, value in given.items():
        if key not in (*accepted, "dtype") and not (
            key in ("tp", "pp", "vpp", "ep") and value == 1
        ):
            have = ", ".join(f"target.{name}" for name in (*accepted, "dtype"))
            raise CkptflowError(f"target={layout} has no target.{key}. It has {have}.")
        if key in _CHOICES:
            one_of(f"target.{key}", value, _CHOICES[key])
        elif key == "tokenizer_model":
            given[key] = str(value)
        elif key == "max_shard_size":
            given[key] = parse_size(value, "target.max_shard_size")
        elif type(value) is not int or value < 1:
            raise CkptflowError(f"target.{key}={value} must be a whole number, 1 or more.")
    dtype = given.pop("dtype", LAYOUTS[layout].default_dtype)
    return Target(layout, msgspec.convert(given, Options), dtype)
