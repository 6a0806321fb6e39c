"""conversion.json, and SHA256SUMS or B3SUMS."""

import hashlib
import platform
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from ckptflow.base.encoding import as_json_dict, digest_of
from ckptflow.base.runner import Tick, no_tick
from ckptflow.base.version import __version__
from ckptflow.families.registry import PLUGIN_VERSIONS
from ckptflow.layouts.checkpoint import MANIFEST, Computations
from ckptflow.model.architecture import Architecture
from ckptflow.model.settings import Settings
from ckptflow.output.outline import SourceAndOutput
from ckptflow.output.settings import LEVELS, Checksum, Level
from ckptflow.source.sidecar import FORMAT_VERSION, read_versioned
from ckptflow.storage import Place, Stamp
from ckptflow.storage.files import hash_of, json_bytes

REVISION = 3  # of what a conversion writes; compat/outputs.py has what each one lacked
_PACKAGES = ("numpy", "ml_dtypes", "safetensors", "torch", "prefect", "hydra-core")

NonFinite = dict[str, dict[str, int]]  # by tensor, the numbers of "nan" and of "inf"


class FileRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A file's checksum, under the name of its algorithm."""

    sha256: str = ""
    blake3: str = ""
    stamp: Stamp

    def __post_init__(self) -> None:
        if bool(self.sha256) == bool(self.blake3):
            raise ValueError("A file needs either sha256 or blake3")

    @property
    def algorithm(self) -> Checksum:
        return "sha256" if self.sha256 else "blake3"

    @property
    def hexdigest(self) -> str:
        return self.sha256 or self.blake3

    def matches(self, path: Place) -> bool:
        """Return whether a file has these bytes, by hashing it."""
        return hash_of(path, self.algorithm) == self.hexdigest


class Logits(Struct, frozen=True):
    """Source against output, over one forward pass."""

    largest: float
    max_difference: float
    same_top_token: float  # the share of positions
    components: list[str] = []  # that it ran
    not_run: list[str] = []  # the model's other components


class Offsets(Struct, frozen=True):
    """Tensors that one side stores with 1 subtracted, and what rounding that costs."""

    tensors: int
    by: int  # from the source to the output
    values: int
    lost: int  # the values that converting back would not give again
    largest: float  # difference, among those


class QuantisationLoss(Struct, frozen=True):
    """What quantising cost: the L2 norm of decoded minus source, over that of the source."""

    tensors: int  # that are quantised
    relative_error: float  # over all of them
    worst_tensor: str
    worst_error: float


class Verification(Struct, frozen=True):
    level: Level
    verdict: str  # "verified" or "unverified"; a failed output is never published
    tensors: int = 0
    source_fingerprint: str | None = None
    output_fingerprint: str | None = None
    logits: Logits | None = None
    offsets: Offsets | None = None
    kept_float32: int = 0  # tensors that were exempt from the cast
    loaded_as: str = ""  # the class that verify=load built, with its transformers release
    quantisation: QuantisationLoss | None = None

    def covers(self, level: Level) -> bool:
        """Return whether this result includes the checks of a ``verify`` level."""
        made = {"exact": self.level != "none", "load": self.loaded_as, "logits": self.logits}
        return bool(made.get(level, True))

    def including(self, earlier: "Verification") -> "Verification":
        """Return this result together with the checks that were made of the same files before."""
        return replace(
            self,
            level=max(self.level, earlier.level, key=LEVELS.index),
            logits=self.logits or earlier.logits,
            loaded_as=self.loaded_as or earlier.loaded_as,
        )


class OutputSettings(Struct, frozen=True):
    """Besides the source's weights, everything that decides the output's bytes."""

    layout: str
    options: dict[str, Any]
    dtype: str
    architecture: Settings  # the source's
    extra_files: dict[str, str] = field(name="side_files")
    carried: str  # digest of the config keys and other values that are copied with the weights
    state_dict: str = ""

    def list_differences(self, earlier: "OutputSettings") -> list[str]:
        """Name what differs from an earlier output's settings, apart from settings added since."""
        settings = [
            f"{name}: {value!r:.40} there and {self.architecture.get(name)!r:.40} here"
            for name, value in earlier.architecture.items()
            if self.architecture.get(name) != value
        ]
        current, previous = msgspec.to_builtins(self), msgspec.to_builtins(earlier)
        others = [key for key in current if key != "architecture" and current[key] != previous[key]]
        return others + settings


class SourceRecord(Struct, frozen=True):
    path: str
    layout: str
    hub: str | None
    files: dict[str, Stamp]
    replica_drift: dict[str, float] = {}
    iteration: int | None = None


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    revision: int = 1
    created: str
    versions: dict[str, str]
    plugins: dict[str, str] = {}  # the version of the plugin that the model's family is from
    config: dict[str, Any]
    working_folder: str = ""  # that the config's relative paths are from
    source: SourceRecord
    settings: OutputSettings
    model: str  # ``model_summary`` in the words of 0.1.0
    model_summary: str = ""
    random_weights: bool
    verification: Verification
    computed: Computations = Computations()
    quantisation_rule: str = ""
    non_finite: NonFinite | None = None  # None in an earlier release's, which did not count
    success_hook_ran: str | None = None  # when hooks.on_success succeeded for this output
    assumptions: list[str] = []
    overrides: Settings = {}  # source.override
    completeness_unchecked: str = ""  # why nothing shows that the source is a whole model
    not_read: list[str] = []  # files and entries of the source that hold other tensors
    file_roles: dict[str, str] = {}
    config_changes: list[str] = []  # from the source's config.json to the output's
    setting_origins: dict[str, str] = field(default={}, name="fact_origins")
    launch_flags: list[str]
    left_out: list[str]
    not_copied: list[str] = field(default=[], name="left_behind")
    notes: list[str]
    warnings: list[str]
    files: dict[str, FileRecord]  # all but the manifest

    @property
    def checksum(self) -> Checksum:
        return "blake3" if any(file.blake3 for file in self.files.values()) else "sha256"


def read_manifest(folder: Place) -> Manifest:
    return read_versioned(folder / MANIFEST, Manifest)


def manifest_bytes(manifest: Manifest) -> bytes:
    return json_bytes(msgspec.to_builtins(manifest))


def settings_of(conversion: SourceAndOutput) -> OutputSettings:
    """Return all that decides the output's bytes, apart from the source's weights."""
    attachments = conversion.output.attachments
    copied_values = json_bytes(attachments.hf_config | attachments.original_class)
    if attachments.multimodal_config:
        copied_values += json_bytes(attachments.multimodal_config)
    if base := conversion.source.base_quantization:
        copied_values += digest_of(base).encode()
    return OutputSettings(
        layout=conversion.output.layout,
        options=as_json_dict(conversion.output.options),
        dtype=conversion.dtype,
        architecture=as_json_dict(conversion.source.known_settings),
        extra_files={
            name: file.sha256 for name, file in attachments.extra_files.items() if file.sha256
        },
        carried=hashlib.sha256(copied_values + attachments.extras).hexdigest(),
        state_dict=conversion.source.computed.state_dict,
    )


def plugin_versions(arch: Architecture) -> dict[str, str]:
    """Return the name and version of the plugin that a model needs, if it needs one."""
    return {arch.plugin: PLUGIN_VERSIONS[arch.plugin]} if arch.plugin else {}


@cache
def versions() -> dict[str, str]:
    found = {"ckptflow": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def checksum(path: Place, algorithm: Checksum, tick: Tick = no_tick) -> FileRecord:
    """Return a file's checksum, with the size and times that it had before it was read."""
    before = path.stamp()
    return FileRecord(**{algorithm: hash_of(path, algorithm, tick)}, stamp=before)


def sums_bytes(files: dict[str, FileRecord]) -> bytes:
    return "".join(f"{files[name].hexdigest}  {name}\n" for name in sorted(files)).encode()
