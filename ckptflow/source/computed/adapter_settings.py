"""peft's adapter_config.json, and verl's shorter record of the same."""

import math
import re
import time
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ckptflow.base.errors import CkptflowError, some
from ckptflow.families.base import Positive, Size
from ckptflow.layouts.configs import shown, switched_on
from ckptflow.layouts.hf.adapter import ADAPTER_CONFIG, places_of_settings
from ckptflow.storage import Place
from ckptflow.storage.files import read_json

_Index = Annotated[int, Meta(ge=0)]
# They say which modules were adapted, which the tensors show, or bear only on training.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "bias", "exclude_modules", "inference_mode",
    "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_bias", "lora_dropout",
    "loraplus_lr_ratio", "megatron_core", "peft_type", "qalora_group_size", "revision",
    "runtime_config", "target_modules", "lora_dtype", "lorap_emb_lr", "lorap_lr_ratio",
    "target_modules_to_tie", "ensure_weight_tying",
}  # fmt: skip
_UNALTERED_BASE = (True, False, "gaussian")
_SECONDS_FOR_PATTERNS, _LONGEST = 20, 10_000


class AdapterSettings(Struct):
    r: Size
    lora_alpha: Positive
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    rank_pattern: dict[str, Size] = {}
    alpha_pattern: dict[str, Positive] = {}
    modules_to_save: list[str] = []
    modules_to_tie: list[str] = []
    target_parameters: list[str] = []
    trainable_token_indices: list[_Index] | dict[str, list[_Index]] = []
    task_type: str = ""
    peft_version: str = ""


class Scales:
    """Each module's rank and scale. The patterns are regular expressions from a file."""

    def __init__(self, settings: AdapterSettings, where: Place) -> None:
        self._settings, self._where = settings, where
        self._deadline = time.monotonic() + _SECONDS_FOR_PATTERNS

    def of(self, module: str, rank: int) -> float:
        settings = self._settings
        if (stated := self._first(settings.rank_pattern, module, settings.r)) != rank:
            raise CkptflowError(
                f"{self._where} gives {module} a rank of {stated}, but its tensors have {rank}."
            )
        alpha = self._first(settings.alpha_pattern, module, settings.lora_alpha)
        return alpha / (math.sqrt(rank) if settings.use_rslora else rank)

    def _first(self, patterns: dict[str, Any], module: str, otherwise: float) -> float:
        import regex  # unlike re, it can be stopped

        for pattern, value in patterns.items():
            seconds = min(max(self._deadline - time.monotonic(), 0), 1)
            try:
                if len(pattern) > _LONGEST or _unrolled(pattern) > _LONGEST:
                    raise TimeoutError
                if regex.match(rf"(.*\.)?({pattern})$", module, timeout=seconds):
                    return float(value) if isinstance(value, float) else int(value)
            except (regex.error, RecursionError, TimeoutError) as error:
                why = error if isinstance(error, regex.error) else "it may take too long"
                raise CkptflowError(
                    f"{self._where} has the pattern {pattern!r:.80}, which cannot be used: {why}."
                ) from None
        return otherwise


def _unrolled(pattern: str) -> float:
    """At most how often a piece is repeated as the pattern is compiled: no timeout covers that."""
    return math.prod(max(float(count), 1) for count in re.findall(r"{(\d+)", pattern))


def file_near(root: Place, weights: Place) -> Place:
    for path in places_of_settings(root, weights):
        if path.is_file():
            return path
    raise CkptflowError(
        f"{weights} holds a LoRA adapter, but nothing records its alpha. Put the run's "
        f'{ADAPTER_CONFIG} in {root}. For plain LoRA, {{"r": 8, "lora_alpha": 16}} with the '
        "run's own numbers will do."
    )


def read_settings(path: Place) -> AdapterSettings:
    config = {key: value for key, value in read_json(path).items() if value is not None}
    known = {*AdapterSettings.__struct_fields__, *_HARMLESS}
    refused = [key for key, value in config.items() if key not in known and switched_on(value)]
    if config.get("peft_type", "LORA") != "LORA":
        refused = ["peft_type"]
    elif config.get("init_lora_weights", True) not in _UNALTERED_BASE:
        refused = ["init_lora_weights"]
    if refused:
        raise CkptflowError(
            f"{path} has {some(shown(key, config[key]) for key in refused)}, with which the model "
            "is not its base plus the adapter's product. Merge it with peft."
        )
    try:
        return msgspec.convert(config, AdapterSettings)
    except msgspec.ValidationError as error:
        raise CkptflowError(f"{path} does not describe a LoRA adapter: {error}.") from None
