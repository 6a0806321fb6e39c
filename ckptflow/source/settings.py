"""What to read: the ``source.*`` keys."""

from msgspec import Struct, field

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, one_of
from ckptflow.families.registry import FAMILIES
from ckptflow.layouts import LAYOUTS
from ckptflow.model.settings import Settings

SOURCES = ("auto", *dict.fromkeys(layout.group for layout in LAYOUTS.values()))
SKIPPABLE_COMPONENTS = ("vision", "mtp")
RAW = "raw"  # source.treat_as: copy the tensors with no architecture check
REPLICA_TOLERANCE = 0.02  # Llama 3 70B's norms are reported to differ by up to 0.01 between shards


class Source(Struct, frozen=True, kw_only=True):
    path: str
    layout: str = "auto"
    tokenizer: str | None = None
    base: str | None = None
    settings: Settings = field(default={}, name="facts")  # model.*
    replica_tolerance: float = REPLICA_TOLERANCE
    checklist: bool = False
    skip: tuple[str, ...] = ()
    from_base: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    treat_as: str | None = None
    override: Settings = {}
    dequantize: bool = False
    stream: bool = False
    on_nan: str = "warn"
    state_dict: str | None = None
    average: int | list[str] | None = None
    # ckptflow sets the rest.
    hub: str | None = None  # hf://org/name@commit, once ``path`` is its place in the Hub cache
    base_hub: str | None = None  # the same for ``base``
    unfetched: list[str] = []  # the repository's files that were not downloaded
    keep_source_keys: bool = False  # read it as an unsupported architecture
    target_dtype: str = "keep"  # so that computed tensors are rounded once
    quantize: str | None = None  # target.quantize
    resharding: bool = False  # the target is Hugging Face's, so the tensors may keep their keys

    def __post_init__(self) -> None:
        one_of("source", self.layout, tuple(dict.fromkeys((*SOURCES, *LAYOUTS))))
        for key, components in (("source.skip", self.skip), ("source.from_base", self.from_base)):
            if not isinstance(components, list | tuple):
                raise CkptflowError(f"{key} must be a list, such as [vision,mtp].")
            for component in components:
                one_of(key, component, SKIPPABLE_COMPONENTS)
        if not isinstance(self.ignore, list | tuple) or not all(
            isinstance(pattern, str) for pattern in self.ignore
        ):
            raise CkptflowError("source.ignore must be a list of globs, such as [value_head.bin].")
        if self.treat_as is not None:
            one_of("source.treat_as", self.treat_as, (RAW, *sorted(FAMILIES)))
        if not _is_dict_by_name(self.override):
            raise CkptflowError(
                "source.override takes settings by name, as in source.override.rope_type=default."
            )
        if not _is_dict_by_name(self.settings):
            raise CkptflowError(
                f"model must be a dict of settings, such as {{'num_heads': 40}}, "
                f"not {self.settings!r:.60}. Presets are for the commands."
            )
        one_of("source.on_nan", self.on_nan, ("warn", "fail"))
        if not isinstance(self.state_dict, str | None):
            raise CkptflowError("source.state_dict must be the name of an entry, such as ema.")
        if self.average is not None:
            _require_average(self.average)
        if not isinstance(self.replica_tolerance, int | float) or not self.replica_tolerance >= 0:
            raise CkptflowError("source.replica_tolerance must be 0 or more.")

    @property
    def assumed_model_type(self) -> str:
        """The model type that source.treat_as names, if it names one."""
        return self.treat_as if self.treat_as and self.treat_as != RAW else ""

    @property
    def is_amended(self) -> bool:
        """Whether the user adds to, or replaces, what the source's own files say."""
        added = self.settings or self.base or self.from_base
        return bool(added or self.override or self.assumed_model_type)


def _require_average(value: object) -> None:
    is_paths = isinstance(value, list) and all(isinstance(path, str) and path for path in value)
    count = len(value) if isinstance(value, list) and is_paths else value
    if type(count) is not int or count < 1:
        raise CkptflowError(
            "source.average must be a number of steps, 1 or more, or a list of checkpoints."
        )
    limits.enforce("source.average", count, limits.AVERAGED)


def _is_dict_by_name(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)
