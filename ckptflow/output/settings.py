"""What to write, and how to check it: the ``target.*`` keys and the whole of a request."""

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, one_of
from ckptflow.base.units import parse_size
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import TOKEN_IDS
from ckptflow.layouts.checkpoint import SUMS, Options
from ckptflow.layouts.megatron.stacks import STACK_LAYOUT, STACKS
from ckptflow.output import changes
from ckptflow.source.locate import Locator
from ckptflow.source.settings import Source
from ckptflow.source.transform import Transform

Level = Literal["none", "exact", "load", "logits"]
LEVELS: tuple[Level, ...] = ("none", "exact", "load", "logits")  # the last two each add to exact
Checksum = Literal["sha256", "blake3"]
SLAB_BYTES = 512 << 20
SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
CHOICES = {
    "dtype": ("keep", "float32", "float16", "bfloat16"),
    "stack": tuple(STACKS),
    "norms": ("te", "local"),
    "embedding_split": ("vocab", "width"),
    "mtp_name": ("transformer_layer", "mtp_model_layer"),
}


class Target(Struct, frozen=True):
    layout: str
    options: Options
    dtype: str


class Request(Struct, frozen=True, kw_only=True):
    source: Source
    target: Target
    output: str
    overwrite: bool = False
    checksum: Checksum = "sha256"
    verify: Level = "exact"
    slab_bytes: int = SLAB_BYTES
    config: dict[str, Any] = {}  # as the user's front end resolved it, for the manifest
    transform: Transform | None = None
    locator: Locator = field(default_factory=Locator)

    def __post_init__(self) -> None:
        one_of("verify", self.verify, LEVELS)
        one_of("output.checksum", self.checksum, tuple(SUMS))

    @property
    def computes_weights(self) -> bool:
        """Whether it averages, transforms or quantises, which go by the logical tensors."""
        return bool(self.source.average or self.transform or self.target.options.quantize)


def make_target(layout: str, **settings: Any) -> Target:
    """Check the ``target.*`` keys, and return the target. A value of None means the default."""
    one_of("target", layout, (*(name for name in LAYOUTS if LAYOUTS[name].architectures), *STACKS))
    name_in_messages = layout
    if layout in STACKS:  # a preset
        if settings.get("stack") not in (None, layout):
            raise CkptflowError(f"target={layout} sets target.stack. Leave that key out.")
        layout, settings = STACK_LAYOUT, settings | {"stack": layout}
    accepted = (*LAYOUTS[layout].list_option_names(settings.get("stack")), *changes.KEYS)
    given = {key: value for key, value in settings.items() if value is not None}
    if isinstance(given.get("dtype"), str):
        given["dtype"] = SHORT_DTYPES.get(given["dtype"], given["dtype"])
    quantize = given.pop("quantize", None)
    for key, value in given.items():
        # A parallel size of 1 is accepted even by a layout that has no such key.
        is_unsplit = key in ("tp", "pp", "vpp", "ep", "etp") and value == 1
        if key not in (*accepted, "dtype") and not is_unsplit:
            have = ", ".join(f"target.{name}" for name in (*accepted, "dtype"))
            raise CkptflowError(f"target={name_in_messages} has no target.{key}. It has {have}.")
        if key in CHOICES:
            one_of(f"target.{key}", value, CHOICES[key])
        elif key in ("tokenizer_model", "tokenizer_pre", "pipeline"):
            given[key] = str(value)
        elif key == "max_shard_size":
            given[key] = parse_size(value, "target.max_shard_size")
        elif key in TOKEN_IDS:
            # Only eos_token_id may be a list.
            ids = value if key == "eos_token_id" and isinstance(value, list) and value else [value]
            if not all(type(id_) is int and id_ >= 0 for id_ in ids):
                raise CkptflowError(f"target.{key}={value} must be a token's id.")
        elif key == "context_length" and type(value) is int and value > 1 << 31:
            limits.enforce("target.context_length", value, 1 << 31)
        elif type(value) is not int or value < 1:
            raise CkptflowError(f"target.{key}={value} must be a whole number, 1 or more.")
    if "etp" not in accepted:
        given.pop("etp", None)
    if quantize is not None:
        given["quantize"] = _check_quantize(str(quantize).lower(), layout, name_in_messages)
    dtype = given.pop("dtype", LAYOUTS[layout].default_dtype)
    return Target(layout, msgspec.convert(given, Options), dtype)


def _check_quantize(choice: str, layout: str, target: str) -> str:
    """Return the value of target.quantize, or say where else that format can be had."""
    if choice in LAYOUTS[layout].quantize_choices:
        return choice
    offers = {name: LAYOUTS[name].quantize_choices for name in ("hf", "gguf")}
    advice = "; ".join(f"target={name} has {', '.join(each)}" for name, each in offers.items())
    if re.match(r"[it]?q\d_", choice) and choice not in offers["gguf"]:
        advice = "K-quants and the like stay with llama-quantize: write target=gguf, and run that"
    raise CkptflowError(f"target={target} has no target.quantize={choice}. {advice}.")
