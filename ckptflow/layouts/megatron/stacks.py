"""The training stacks built on Megatron: which one saved a checkpoint, and what each can run."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ckptflow.base.errors import CkptflowError
from ckptflow.families import Decoder
from ckptflow.families.stack_support import AS_IN_MEGATRON, StackSupport
from ckptflow.layouts.megatron import hybrid
from ckptflow.layouts.megatron.training_records import SWIFT_ARGS, VERL_CONFIG
from ckptflow.model.mappings import BRIDGE, MBRIDGE, SLIME, SWIFT, VERL, Args
from ckptflow.storage import Place
from ckptflow.storage.files import optional_json


class Stack(NamedTuple):
    title: str
    is_megatron_lm: bool = False  # it has that loader: rank files, and a padded vocabulary
    needs_even_vocabulary: bool = False  # TP must divide it, since it pads nothing
    takes_nested_fields: bool = True  # in the overrides of its model config
    assumption: str = ""


STACKS = {
    BRIDGE: Stack("Megatron-Bridge 0.8", needs_even_vocabulary=True),
    VERL: Stack("verl", needs_even_vocabulary=True, takes_nested_fields=False),
    SWIFT: Stack("ms-swift 4"),
    SLIME: Stack(
        "slime", is_megatron_lm=True, assumption="that slime's MODEL_ARGS describe this model"
    ),
}
STACK_LAYOUT = "megatron_dist"  # of target=bridge and the like
STACK_ARG = "target_stack"  # in an output's args, since rank files may not show it

VISION_KEY = re.compile(
    r"(vision_model|vision_projection|vision_tower|(model\.)?visual|multi_modal_projector"
    r"|mm_projector|audio_tower|embed_vision|embed_audio)\."
)
_STACK_BY_KEY = {
    SWIFT: re.compile(r"visual\.(visual|vision_tower)\."),
    SLIME: re.compile(r"model\.visual\.|.*\.self_attention\.linear_attn\."),
    MBRIDGE: re.compile(r"vision_model\.blocks\."),
}
_WHOLE_IN_PROJ = ".self_attention.in_proj.weight"
_SEPARATE_IN_PROJ = re.compile(r".*\.self_attention\.in_proj_(qkvz?|ba)\.")


def detect_stack(keys: Collection[str], args: Args, root: Place, is_torch_dist: bool) -> str | None:
    """Return the stack whose keys and values a checkpoint has, or None for megatron-core's own.

    ``root`` is the folder in which the trainer keeps its settings.
    """
    _refuse_other_delta_nets(keys, root)
    for stack, pattern in _STACK_BY_KEY.items():
        if any(map(pattern.match, keys)):
            return _require_one_kind(stack, keys, root)
    # In torch_dist, megatron-core stores the six parts of in_proj apart.
    if is_torch_dist and any(key.endswith(_WHOLE_IN_PROJ) for key in keys):
        return _require_one_kind(SWIFT, keys, root)
    if isinstance(args.get(STACK_ARG), str) and args[STACK_ARG] in STACKS:
        return _require_one_kind(args[STACK_ARG], keys, root)
    if _was_saved_by_swift(args, root):
        return _require_one_kind(SWIFT, keys, root)
    if (root / VERL_CONFIG).is_file():
        return VERL
    return BRIDGE if any(map(VISION_KEY.match, keys)) else None


def _was_saved_by_swift(args: Args, root: Place) -> bool:
    saved = optional_json(root / SWIFT_ARGS) or {}
    return bool(args.get("model_dir") or args.get("hf_model_type") or saved.get("model_dir"))


def _refuse_other_delta_nets(keys: Collection[str], root: Place) -> None:
    """Refuse the two other ways in which ms-swift can build Gated DeltaNet."""
    if key := next(filter(_SEPARATE_IN_PROJ.match, keys), None):
        is_transformers = any(each.endswith(".self_attention.norm.weight") for each in keys)
        variant = "USE_MCORE_GDN=0" if is_transformers else "linear_decoupled_in_proj"
        raise CkptflowError(
            f"{root} has {key}, as ms-swift saves it with {variant}, which is not supported. "
            "Export it with ms-swift."
        )


def _require_one_kind(stack: str, keys: Collection[str], root: Place) -> str:
    """Return the stack, unless the keys leave it open whose order linear_qkv has."""
    if stack == SWIFT and any(f"{_WHOLE_IN_PROJ}." in key for key in keys):
        raise CkptflowError(
            f"{root} is from ms-swift, but has Megatron's own parts of in_proj, so nothing shows "
            "the order of its linear_qkv. This variant is not supported. Export it with ms-swift."
        )
    return stack


def get_support(arch: Decoder, stack: str | None) -> StackSupport:
    return arch.support_in(stack) or AS_IN_MEGATRON


def builds_hybrid_model(arch: Decoder, stack: str | None) -> bool:
    return get_support(arch, stack).is_hybrid or hybrid.is_needed(arch)


def lists_layers(arch: Decoder, stack: str | None) -> bool:
    """Return whether the stack's config lists each layer's kind, even if all are alike."""
    if get_support(arch, stack).lists_layers or builds_hybrid_model(arch, stack):
        return True
    # slime's scripts give every model with experts a --moe-layer-freq.
    return stack == SLIME and bool(arch.num_experts)


def list_unsupported_values(arch: Decoder, stack: str) -> Iterator[str]:
    """Describe each setting that the stack ignores, and that it cannot be told."""
    for ignored in get_support(arch, stack).list_ignored(arch.settings):
        fields = ignored.overrides(arch.settings)
        is_nested = any("." in field for field in fields)
        if not fields or (is_nested and not STACKS[stack].takes_nested_fields):
            own, used = arch.settings[ignored.name], ignored.value_in_stack(arch.settings)
            yield f"{ignored.name}={own} (it always takes {used!r})"


def has_head_state(arch: Decoder, stack: str | None) -> bool:
    """Return whether the stack saves an extra state for the head, which GPTModel leaves out."""
    return builds_hybrid_model(arch, stack) or (stack == SWIFT and arch.tied_embeddings)


def list_assumptions(arch: Decoder, stack: str) -> list[str]:
    own = get_support(arch, stack).assumption
    assumptions = STACKS[stack].assumption, own(arch.settings) if callable(own) else own
    return list(filter(None, assumptions))


def padded_rows(arch: Decoder, tp: int) -> int:
    """Return the rows of the embedding in a stack that pads only as far as TP needs."""
    return -(-arch.vocab_size // tp) * tp
