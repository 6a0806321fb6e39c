"""A checkpoint as it passes from one step to the next. It holds no weights, and encodes as JSON."""

import json
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.families.vision_family import VISION
from ckptflow.model.architecture import Architecture
from ckptflow.model.settings import Settings
from ckptflow.storage import Stamp
from ckptflow.tensors.recipes import Encoding, Tensor

SIDECAR = "ckptflow.json"
SUMS = {"sha256": "SHA256SUMS", "blake3": "B3SUMS"}  # by output.checksum
MANIFEST = "conversion.json"

RotaryOrder = Literal["halves", "pairs"]
# rank file ("" if there are no ranks) -> key -> tensor
StoredTensors = dict[str, dict[str, Tensor]]


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a model is split and named in a layout. A user sets some; a reader finds them all."""

    stack: str | None = None  # the training stack built on Megatron whose keys it has
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    etp: int | None = None  # if it is not tp
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    pipeline: str | None = None  # Megatron's layout string
    mtp_name: str | None = None
    embedding_split: Literal["vocab", "width"] | None = None
    norms: Literal["te", "local"] | None = None
    max_shard_size: int | None = None
    shards: int | None = None
    iteration: int | None = None  # Megatron's; None is a release
    tokenizer_model: str | None = None  # for Megatron's args
    tokenizer_pre: str | None = None  # llama.cpp's name for how text is split
    quantize: str | None = None
    # Values to write in place of the source's. Every layout takes these.
    context_length: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    # The rest follow from the above and the architecture.
    padded_vocab: int | None = None
    stage_layers: tuple[int, ...] = ()  # of each virtual stage, in the order the model runs
    kv_copies: int = 1  # neighbouring ranks that hold the same KV head
    mtp_stage: int | None = None  # if it is not the last
    # The checkpoint has only the rank files that Megatron saves, and not all those that it loads.
    only_savers: bool = False
    separate_experts: bool = False  # each has its own keys, although the publisher stacks them

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp


class ExtraFile(Struct, frozen=True, omit_defaults=True):
    """A tokenizer or config file to write: a copy, a text, or a tiktoken vocabulary to convert."""

    path: str = ""
    sha256: str = ""  # of a copy
    text: str = ""
    from_tiktoken: bool = False
    named: bool = False  # it is from a folder that the user named
    renamed: bool = False  # a second copy, under the name that transformers looks for


class Attachments(Struct, frozen=True, kw_only=True):
    """The files and config keys that are copied with the weights."""

    extra_files: dict[str, ExtraFile] = {}
    not_copied: list[str] = []  # files and folders of the source
    hf_config_text: str = "{}"  # as text, since strict JSON would turn Infinity into null
    whole_config_text: str = "{}"  # the config.json that a Hugging Face output's is a patch of
    multimodal_config_text: str = "{}"  # with a vision encoder, the config around that one
    quantization_keys: dict[str, Any] = {}  # what a quantised output adds to its config.json
    extras: bytes = b""  # CodeGeeX's other top-level keys, pickled
    random_weights: bool = False
    # With source.treat_as: the config's own model_type, architectures and auto_map.
    original_class: dict[str, Any] = {}

    @property
    def hf_config(self) -> dict[str, Any]:
        """Keys of config.json that are no settings, such as token ids."""
        config: dict[str, Any] = json.loads(self.hf_config_text)
        return config

    @property
    def whole_config(self) -> dict[str, Any]:
        config: dict[str, Any] = json.loads(self.whole_config_text)
        return config

    @property
    def multimodal_config(self) -> dict[str, Any]:
        config: dict[str, Any] = json.loads(self.multimodal_config_text)
        return config


class UnknownSetting(Struct, frozen=True):
    """A key in someone else's config that we do not know, and that is switched on."""

    text: str  # name=value
    config: str
    may_change_outputs: bool
    kept_in_hf: bool = False  # it reaches the config.json of a Hugging Face output


class Computations(Struct, frozen=True, omit_defaults=True):
    """How the source's tensors were computed, where they are not simply read."""

    merged: int = 0  # tensors that an adapter changed
    base: str = ""  # that it was merged into
    decoded: int = 0  # tensors that were quantised
    quantisation: str = ""
    decoded_to: str = ""
    from_base: tuple[str, ...] = ()  # the components that source.from_base added
    from_base_path: str = ""
    state_dict: str = ""  # the one that the user chose, of several in the files
    averaged: tuple[str, ...] = ()  # the checkpoints whose mean it is
    transformed: int | None = None  # tensors that the user's function changed, if one ran


class WeightFormat(Struct, frozen=True, array_like=True, gc=False):
    """How a quantised weight is stored.

    In a key, {key} stands for the key that the weight has in floats, and {module} for that
    without its ".weight".
    """

    encoding: Encoding
    codes_key: str
    codes_dtype: str
    scales_key: str = ""
    shape_dtype: str = ""  # of the ``weight_shape`` beside it, if it has one


class BaseQuantization(Struct, frozen=True):
    """How source.base is quantised, for target.quantize=base."""

    config_keys: dict[str, Any]  # of its config.json
    formats: dict[str, WeightFormat]  # by the key that each weight has in floats


class Description(Struct, frozen=True, kw_only=True):
    """All that is known of a checkpoint, except its tensors."""

    path: str
    layout: str
    arch: Architecture
    options: Options = Options()
    attachments: Attachments = Attachments()
    files: dict[str, Stamp] = {}  # the weight files
    iteration: int | None = None  # of training, where a folder's name says it
    origins: dict[str, str] = {}  # where each setting came from
    assumed: list[str] = []  # settings that nothing gave, and that have a fair default
    missing_settings: list[str] = []  # settings that nothing gave, and that have a placeholder
    assumptions_by_setting: dict[str, str] = {}  # about the forward pass, in words
    class_assumptions: list[str] = []  # that source.treat_as or a plugin is right about the model
    unknown_settings: list[UnknownSetting] = []
    padding_multiples: list[int] = []  # what the vocabulary may have been padded to a multiple of
    unproven_vocab_size: int | None = None  # a smaller size that the source gives, with no proof
    computed: Computations = Computations()
    base_quantization: BaseQuantization | None = None
    vision_problem: str = ""  # why its vision encoder is no part of the architecture
    skipped: list[str] = []  # the components that source.skip left out, in words
    unsupported_reason: str = ""  # if the architecture is ``Unsupported``
    completeness_unchecked: str = ""  # why nothing shows that the tensors are a whole model
    original_config_text: str = "{}"  # the source's config.json, before any repair or merge
    file_roles: dict[str, str] = {}
    not_read: list[str] = []  # files and entries that hold other tensors, for the verdict
    unaccounted: list[str] = []  # unread files that may be a part of the model, each described
    notes: list[str] = []
    warnings: list[str] = []

    @property
    def known_settings(self) -> Settings:
        """The architecture's settings, without those that only have a placeholder."""
        settings = self.arch.settings
        return {name: settings[name] for name in settings if name not in self.missing_settings}

    @property
    def stored_arch(self) -> Architecture:
        """The architecture that its own files have, without what source.from_base added."""
        return self.arch.without(*self.computed.from_base)

    @property
    def assumptions(self) -> list[str]:
        """List what must also be true for equal tensors to mean an equal model."""
        about_unknown_settings = [
            f"that {setting.text} in {setting.config} changes nothing"
            for setting in self.unknown_settings
            if setting.may_change_outputs
        ]
        about_settings = self.assumptions_by_setting.values()
        return [*self.class_assumptions, *about_settings, *about_unknown_settings]

    def require_settings(self, but: frozenset[str] = frozenset()) -> None:
        """Raise an error if a setting is missing, unless it is one of ``but``."""
        if lacking := [setting for setting in self.missing_settings if setting not in but]:
            raise CkptflowError(
                missing_settings_message(self.path, lacking, self.assumptions_by_setting)
            )


class Replica(Struct, frozen=True, array_like=True, gc=False):
    """Bytes that a checkpoint holds twice."""

    name: str
    rank: str
    key: str
    original: Tensor
    copy: Tensor
    must_equal: str = ""  # the message if they differ at all; without it, they may drift a little

    @property
    def where(self) -> str:
        return in_rank(self.rank, self.key)


class Checkpoint(Struct, frozen=True):
    """Tensors under the layout's own names."""

    description: Description
    stored: StoredTensors
    # Whole tensors from source.from_base, or those of a vision encoder with a ``vision_problem``.
    other_tensors: dict[str, Tensor] = {}
    renamed: bool = False  # some keys in the files are variants of the layout's own
    replicas: list[Replica] = []  # that only the layout's reader knows of

    def described_with(self, **changes: Any) -> "Checkpoint":
        """Return the checkpoint with some fields of its description replaced."""
        return replace(self, description=replace(self.description, **changes))


def in_rank(rank: str, text: str) -> str:
    """Prefix a message with its rank file's name, unless the layout has no ranks."""
    return f"{rank}: {text}" if rank else text


class Model(Struct, frozen=True):
    """Logical tensors: whole, unfused and unpadded."""

    description: Description
    tensors: dict[str, Tensor]
    rotary: RotaryOrder = "halves"
    replicas: list[Replica] = []
    padding: dict[str, Tensor] = {}
    replaced: dict[str, Tensor] = {}  # as they were before the user's transform changed them

    def tensor_names_by_component(self) -> dict[str, list[str]]:
        arch = self.description.arch
        names = {
            name: [tensor for placed in part.placed_blocks() for tensor, _, _ in placed.tensors()]
            for name, part in arch.components.items()
        }
        if self.description.vision_problem:
            described = arch.shapes()
            names[VISION] = [name for name in self.tensors if name not in described]
        return names


_HINTS = {
    "vocab_size": "the size before padding; source.tokenizer=DIR can give it too",
    "rope_factor": "YaRN's factor; or 8 for Llama 3.1 and 3.3, 32 for Llama 3.2 1B and 3B",
}


def missing_settings_message(
    path: str, settings: list[str], assumptions_by_setting: dict[str, str]
) -> str:
    """Return the error text that names the missing ``settings`` and says how to give them."""
    # The shapes give these two once the number of heads is known.
    derivable = [
        name
        for name in settings
        if name in ("num_kv_heads", "head_dim") and "num_heads" in settings
    ]
    options_to_set = [
        f"model.{setting}=... ({_HINTS[setting]})" if setting in _HINTS else f"model.{setting}=..."
        for setting in settings
        if setting not in derivable
    ]
    message = (
        f"{path} does not record {', '.join(settings)}. Set source.base to the model that it was "
        f"trained from, choose a preset with model=NAME, or set {', '.join(options_to_set)}."
    )
    if "num_kv_heads" in derivable:
        message += " The KV heads then follow from the shapes."
    if assumptions_by_setting:
        others = ", ".join(
            f"{words} (model.{setting})" for setting, words in assumptions_by_setting.items()
        )
        message += f" Also unknown, and assumed unless you set them: {others}."
    return message
