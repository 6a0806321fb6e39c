"""Checks a target's TP, PP and EP sizes against a model, and works out what follows from them."""

import itertools

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.families import Clip, Decoder
from ckptflow.families.vision_family import list_tp_dimensions
from ckptflow.layouts.base import find_undivided
from ckptflow.layouts.checkpoint import Options
from ckptflow.layouts.megatron import arguments, stacks, stages
from ckptflow.model.mappings import SLIME
from ckptflow.model.rule import TEXT

OPTION_NAMES = (
    "tp", "pp", "vpp", "ep", "etp", "pipeline", "first_stage_layers", "last_stage_layers",
)  # fmt: skip


def find_tp_problem(arch: Decoder, options: Options) -> str | None:
    """Return why Megatron cannot split a decoder that ``options.tp`` divides in other layouts."""
    tp, transformer_engine = options.tp, options.norms != "local"
    if tp > 1 and not stacks.get_support(arch, options.stack).has_tp:
        return f"is not possible, since target={options.stack} runs this model only at TP 1"
    for block in arch.distinct_blocks():
        kv_groups = (arch.settings | block.settings)["num_kv_heads"]
        if tp % kv_groups and kv_groups % tp:
            return f"neither divides nor is a multiple of the {kv_groups} KV groups"
        sizes = block.megatron_in(options.stack).tp_dimensions(block, transformer_engine)
        if problem := find_undivided(sizes, tp):
            return problem
    splits_experts = arch.num_experts and not arch.settings["mlp_bias"] and not options.etp
    if splits_experts and arch.settings["ffn_size"] % tp:
        rows = arch.settings["ffn_size"]
        return f"does not divide the {rows} MLP rows of each expert (see target.etp)"
    return find_undivided(_tp_dimensions_in_stack(arch, options), tp)


def _tp_dimensions_in_stack(arch: Decoder, options: Options) -> dict[str, int]:
    """Return the sizes that TP must divide in this training stack, and not in Megatron-LM."""
    sizes: dict[str, int] = {}
    for name in stacks.get_support(arch, options.stack).rebuilt:
        if name in arch.components:
            sizes |= list_tp_dimensions(arch.components[name])
    stack = stacks.STACKS.get(options.stack or "")
    if stack and stack.needs_even_vocabulary:
        sizes["rows of the embedding"] = options.padded_vocab or arch.vocab_size
    return sizes


def complete_split(arch: Decoder | Clip, options: Options) -> Options:
    """Return the options with each stage's layers, the experts' TP and the embedding's rows."""
    options = stages.with_stages(options, arch.num_layers, getattr(arch, "mtp_layers", 0))
    rows = arguments.padded_vocab(arch.vocab_size, options.tp)
    if isinstance(arch, Decoder):
        _require_independent_stages(arch, options)
        if stacks.builds_hybrid_model(arch, options.stack):
            _require_mtp_beside_last_layer(arch, options)
    if isinstance(arch, Decoder) and options.stack:
        _require_stages_for_stack(arch, options)
        if not stacks.STACKS[options.stack].is_megatron_lm:
            rows = stacks.padded_rows(arch, options.tp)
    return replace(options, etp=_choose_expert_tp(arch, options), padded_vocab=rows or None)


def _require_independent_stages(arch: Decoder, options: Options) -> None:
    """Refuse a pipeline stage whose first layer needs more of the one before than its output."""
    for block in arch.distinct_blocks():
        if options.pp > 1 and not block.megatron_in(options.stack).supports_pp:
            raise CkptflowError(
                f"The layer spec for this {block.TITLE} runs only at PP 1. Leave target.pp out."
            )
    reasons = {
        number: reason
        for number, layer in enumerate(arch.components[TEXT].layers)
        for block in layer
        if (reason := block.megatron.needs_earlier_layer(block))
    }
    for first_layer in itertools.accumulate(options.stage_layers):
        if first_layer in reasons:
            allowed = (str(n) for n in range(arch.num_layers) if n not in reasons)
            raise CkptflowError(
                f"A pipeline stage would start at layer {first_layer}, which "
                f"{reasons[first_layer]}. Move it with target.pipeline or "
                f"target.first_stage_layers. Layers that can start one: {', '.join(allowed)}."
            )


def _require_stages_for_stack(arch: Decoder, options: Options) -> None:
    needed, first_stage = len(arch.settings.get("deepstack_layers", ())), options.stage_layers[0]
    if first_stage < needed:
        raise CkptflowError(
            f"Deepstack adds image features after each of the first {needed} layers, which must "
            f"be on the first pipeline stage, and that has {first_stage}. Lower target.pp or "
            "target.vpp, or set target.first_stage_layers."
        )
    if options.pipeline and options.stack == SLIME and stacks.get_support(arch, SLIME).flags:
        raise CkptflowError(
            "slime's spec for this model takes no pipeline layout. Use target.first_stage_layers "
            "and target.last_stage_layers in the place of target.pipeline."
        )


def _require_mtp_beside_last_layer(arch: Decoder, options: Options) -> None:
    if options.mtp_stage is not None or (arch.mtp_layers and not options.stage_layers[-1]):
        raise CkptflowError(
            "The output is a HybridModel, which has MTP on its last stage, with the last layer. "
            "Move the m there in target.pipeline."
        )


def _choose_expert_tp(arch: Decoder | Clip, options: Options) -> int | None:
    """Return target.etp, checked, or the largest valid size. Return None if that equals TP."""
    if not isinstance(arch, Decoder) or not arch.num_experts:
        return None
    has_biases, rows = arch.settings["mlp_bias"], arch.settings["ffn_size"]
    largest = 1 if has_biases else options.tp  # Megatron cannot split experts that have biases
    valid = [size for size in range(1, largest + 1) if options.tp % size == rows % size == 0]
    etp = options.etp or valid[-1]
    if etp not in valid:
        why = "split experts that have biases" if has_biases else "divide TP and an expert's rows"
        raise CkptflowError(
            f"target.etp={etp} cannot {why}. Valid sizes: {', '.join(map(str, valid))}."
        )
    return None if etp == options.tp else etp
