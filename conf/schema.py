"""The type of every config key. docs/configuration.md says what each means."""

from dataclasses import dataclass, field, make_dataclass
from typing import Any

from msgspec import inspect

from ckptflow.families import ARCHITECTURES, Unsupported
from ckptflow.source.settings import REPLICA_TOLERANCE


def _plain_type(info: inspect.Type) -> Any:
    """Return the Python type that Hydra should parse a setting as."""
    if isinstance(info, inspect.UnionType):
        return _plain_type(info.types[0])
    if isinstance(info, inspect.VarTupleType):  # a value for each layer
        return list[Any]
    plain = {inspect.IntType: int, inspect.FloatType: float, inspect.BoolType: bool}
    return plain.get(type(info), str)


def list_model_keys() -> dict[str, Any]:
    """Return the type of each ``model.*`` key: every setting, those of loaded plugins included."""
    return {
        name: setting_type
        for architecture in ARCHITECTURES.values()
        if architecture is not Unsupported
        for name, setting_type in architecture.setting_types().items()
    }


@dataclass
class Preset:
    name: str | None = None  # by default, the name of its file
    hub: str | None = None  # the default source, where the checkpoints folder has none
    # How its publisher stores it, for samples.
    layout: str = "hf"
    shards: int = 1
    dtype: str = "bfloat16"


def _make_model_config() -> Any:
    fields = [
        (name, _plain_type(inspect.type_info(setting_type)) | None, field(default=None))
        for name, setting_type in list_model_keys().items()
    ]
    return make_dataclass("ModelConfig", fields, bases=(Preset,))()


@dataclass
class SourceConfig:
    layout: str = "auto"
    path: str | None = None
    tokenizer: str | None = None
    base: str | None = None
    skip: list[str] = field(default_factory=list)
    from_base: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    treat_as: str | None = None
    override: dict[str, Any] = field(default_factory=dict)
    dequantize: bool = False
    stream: bool = False
    on_nan: str = "warn"
    state_dict: str | None = None
    average: Any = None  # a number of steps, or a list of paths
    replica_tolerance: float = REPLICA_TOLERANCE
    checklist: bool = False


@dataclass
class TargetConfig:
    layout: str = "hf"
    stack: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    tp: int | None = None
    pp: int | None = None
    vpp: int | None = None
    ep: int | None = None
    etp: int | None = None
    pipeline: str | None = None
    mtp_name: str | None = None
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    embedding_split: str | None = None
    norms: str | None = None
    max_shard_size: str | None = None
    shards: int | None = None
    iteration: int | None = None
    tokenizer_model: str | None = None
    tokenizer_pre: str | None = None
    context_length: int | None = None
    bos_token_id: int | None = None
    eos_token_id: Any = None  # one, or a list
    pad_token_id: int | None = None


@dataclass
class OutputConfig:
    path: str | None = None
    root: str = "outputs"
    overwrite: bool = False
    checksum: str = "sha256"


@dataclass
class RunnerConfig:
    kind: str = "threads"
    workers: int | None = None
    address: str | None = None
    slab_size: str = "512MiB"
    retries: int = 3
    retry_delay: float = 2.0
    worker_timeout: float = 300.0


@dataclass
class HooksConfig:
    on_success: list[str] | None = field(default=None, repr=False)  # which may hold secrets
    on_failure: list[str] | None = field(default=None, repr=False)
    timeout: float = 3600.0


@dataclass
class Config:
    model: Any = field(default_factory=_make_model_config)
    source: SourceConfig = field(default_factory=SourceConfig)
    target: TargetConfig = field(default_factory=TargetConfig)
    output: OutputConfig = field(default_factory=OutputConfig)
    runner: RunnerConfig = field(default_factory=RunnerConfig)
    hooks: HooksConfig = field(default_factory=HooksConfig)
    newest: int | None = None
    verify: str = "exact"
    dry_run: bool = False
    history: bool = True
