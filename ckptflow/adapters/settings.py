"""Reads peft's adapter_config.json, and verl's shorter form of it."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ckptflow.adapters.patterns import Patterns
from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.layouts.hf.adapter import ADAPTER_CONFIG, list_adapter_configs
from ckptflow.model.config import format_setting, is_enabled
from ckptflow.model.settings import Positive, Size
from ckptflow.storage import Place
from ckptflow.storage.files import read_json

_Index = Annotated[int, Meta(ge=0)]
# These do not change what a saved adapter computes. A test against peft changes each in turn.
_IGNORED_KEYS = {
    "base_model_name_or_path", "inference_mode", "lora_dropout", "megatron_core", "peft_type",
    "qalora_group_size", "revision", "runtime_config",
    # Each is read only under its own init_lora_weights.
    "astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config",
    # peft derives these from ensure_weight_tying as it loads.
    "modules_to_tie", "target_modules_to_tie",
    # Other trainers add these, and peft drops them.
    "lora_dtype", "lorap_emb_lr", "lorap_lr_ratio", "loraplus_lr_ratio",
}  # fmt: skip
# The other initialisations subtract the adapter's first product from the base, or quantise it.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_VARIANT_CONFIGS = ("arrow_config", "kasa_config", "use_bdlora")


class ExpertPacking(Struct):
    """Unsloth's record of how it packed the LoRA of fused experts: for all parameters, or one."""

    lora_A_layout: str = "grouped_by_expert"
    lora_B_layout: str = ""
    num_experts: int | None = None
    parameters: "dict[str, ExpertPacking]" = {}


class AdapterSettings(Struct):
    r: Size
    lora_alpha: Positive
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    rank_pattern: dict[str, Size] = {}
    alpha_pattern: dict[str, Positive] = {}
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    trainable_token_indices: list[_Index] | dict[str, list[_Index]] = []
    task_type: str = ""
    peft_version: str = ""
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    ensure_weight_tying: bool = False
    bias: str = "none"
    lora_bias: bool | None = None
    init_lora_weights: bool | str = True
    auto_mapping: dict[str, Any] = {}
    lora_B_layout: str = ""
    unsloth_fused_expert_lora: ExpertPacking | None = None
    # True of peft's own file. With a shortened config, absent fields are inferred from the tensors.
    has_every_field: bool = False


class Scales:
    """Each module's rank and scale. The patterns are regular expressions from a file."""

    def __init__(self, settings: AdapterSettings, where: Place) -> None:
        self._settings, self.where, self._patterns = settings, where, Patterns(where)

    def compute_scale(self, module: str, rank: int) -> float:
        """Return the factor of a module's update, after checking its rank against the config."""
        settings = self._settings
        configured = self._look_up(settings.rank_pattern, module, settings.r)
        if configured != rank:
            raise CkptflowError(
                f"{self.where} gives {module} a rank of {configured}, but its tensors have {rank}."
            )
        alpha = self._look_up(settings.alpha_pattern, module, settings.lora_alpha)
        return alpha / (math.sqrt(rank) if settings.use_rslora else rank)

    def _look_up(self, patterns: dict[str, Any], module: str, default: float) -> float:
        """Return the value of the first pattern that matches the module, or else the default."""
        for pattern, value in patterns.items():
            if self._patterns.match(pattern, module, r"(.*\.)?({})$"):
                return float(value) if isinstance(value, float) else int(value)
        return default


def find_adapter_config(root: Place, weights: Place) -> Place:
    """Return the path of the adapter's config, which must exist."""
    for path in list_adapter_configs(root, weights):
        if path.is_file():
            return path
    raise CkptflowError(
        f"{weights} holds a LoRA adapter, but nothing records its alpha. Put the run's "
        f'{ADAPTER_CONFIG} in {root}. For plain LoRA, {{"r": 8, "lora_alpha": 16}} with the '
        "run's own numbers will do."
    )


def _is_on(key: str, value: object) -> bool:
    """Return whether a setting is enabled. For a LoRA variant, {} means on, with its defaults."""
    return is_enabled(value) or (value == {} and key in _VARIANT_CONFIGS)


def read_settings(path: Place) -> AdapterSettings:
    """Read an adapter's config, refusing LoRA variants that cannot be merged as a plain sum."""
    saved = read_json(path)
    config = {key: value for key, value in saved.items() if value is not None}
    recognised_keys = {*AdapterSettings.__struct_fields__, *_IGNORED_KEYS}
    refused = [
        key for key, value in config.items() if key not in recognised_keys and _is_on(key, value)
    ]
    if config.get("peft_type", "LORA") != "LORA":
        refused = ["peft_type"]
    elif config.get("init_lora_weights", True) not in _INITS_THAT_KEEP_THE_BASE:
        refused = ["init_lora_weights"]
    if refused:
        listed = join_first_few(format_setting(key, config[key]) for key in refused)
        raise CkptflowError(
            f"{path} has {listed}, with which the model is not its base plus the adapter's "
            "product. Merge it with peft."
        )
    # Either key marks peft's own file, as opposed to a shortened one such as verl's.
    config["has_every_field"] = "target_modules" in saved or "inference_mode" in saved
    try:
        return msgspec.convert(config, AdapterSettings)
    except msgspec.ValidationError as error:
        raise CkptflowError(f"{path} does not describe a LoRA adapter: {error}.") from None
