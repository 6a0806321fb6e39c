"""Checks that a layout supports a model, and describes the output. It does no work per tensor."""

from msgspec import Struct
from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, bullets, join_first_few
from ckptflow.blocks.latent_attention import LatentAttention
from ckptflow.families import Decoder, Unsupported
from ckptflow.families.decoder import MTP
from ckptflow.families.vision_family import VISION
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import Layout
from ckptflow.layouts.checkpoint import Description, Options
from ckptflow.layouts.megatron.stacks import STACK_LAYOUT, STACKS, list_assumptions
from ckptflow.layouts.table import list_unplaced_tensors
from ckptflow.model.architecture import Architecture
from ckptflow.model.rule import TEXT
from ckptflow.output import changes
from ckptflow.output.settings import Target
from ckptflow.storage import Place

_SLIGHT_EPSILON = 1e-5  # GLM-4.7-Flash and Moonlight have it, and are trained in Megatron


class SourceAndOutput(Struct, frozen=True):
    """A conversion without its tensors: what the source is, and what the output will be."""

    source: Description
    output: Description
    dtype: str


def describe_conversion(source: Description, target: Target) -> SourceAndOutput:
    return SourceAndOutput(source, describe_output(source, target), target.dtype)


def describe_output(source: Description, target: Target) -> Description:
    """Return the output's description, or raise an error that says why the target cannot be."""
    source, layout = changes.apply_changes(source, target.options), LAYOUTS[target.layout]
    if source.unaccounted:
        read = join_first_few((Place(path).name for path in source.files), 2)
        raise CkptflowError(
            f"Besides {read}, {source.path} has tensors that may be a part of the trained model. "
            "Name the files to leave out in source.ignore=[...]."
            f"{bullets(source.unaccounted)}"
        )
    _require_supported(source, layout, target.options.stack)
    if target.options.quantize not in (None, "base") and not isinstance(source.arch, Decoder):
        why = f" ({source.unsupported_reason})" if source.unsupported_reason else ""
        raise CkptflowError(
            f"target.quantize={target.options.quantize} knows the linear layers of the decoder "
            f"families, and {source.path} is a {source.arch.TITLE}{why}. If it has a quantised "
            "release, set source.base to that, and target.quantize=base."
        )
    arch, options = layout.select_components(source.arch), target.options
    source.require_settings(but=layout.optional_settings(options))
    if problem := layout.tp_problem(arch, options):
        valid = ", ".join(map(str, valid_tp_sizes(source, layout, options.stack)))
        raise CkptflowError(f"target.tp={options.tp} {problem}. Valid sizes: {valid}.")
    unknown_settings = source.unknown_settings
    if layout.group == "hf":
        unknown_settings = [setting for setting in unknown_settings if not setting.kept_in_hf]
    notes = list(source.notes)
    if harmless := [setting.text for setting in unknown_settings if not setting.may_change_outputs]:
        notes.append(
            f"Skipped settings that ckptflow does not know: {join_first_few(harmless, 6)}."
        )
    return replace(
        source,
        layout=layout.name,
        arch=arch,
        options=replace(
            layout.complete_options(arch, options),
            quantize=options.quantize,
            separate_experts=_needs_separate_experts(source, options),
            **changes.requested_changes(options),
        ),
        attachments=replace(
            source.attachments,
            extra_files=layout.supported_extra_files(source.attachments.extra_files),
        ),
        unknown_settings=unknown_settings,
        assumptions_by_setting=source.assumptions_by_setting
        | _latent_epsilon(source, layout)
        | _stack_assumption(arch, options.stack),
        notes=notes,
    )


def _needs_separate_experts(source: Description, options: Options) -> bool:
    """Return whether experts that their publisher stacks are quantised under a key for each."""
    arch, base = source.arch, source.base_quantization
    if not (
        isinstance(arch, Decoder) and arch.vision_family and arch.vision_family.text_tensor_names
    ):
        return False
    return any(".experts.0." in key for key in base.formats) if base else options.quantize == "int4"


def _require_supported(source: Description, layout: Layout, stack: str | None) -> None:
    """Raise an error, which names the targets that would do, unless this one takes the model."""
    name = stack or layout.name
    has_vision_encoder = isinstance(source.arch, Decoder) and VISION in source.arch.components
    if problem := _why_unsupported(source, layout, stack):
        is_unsupported = isinstance(source.arch, Unsupported)
        advice = f" {Unsupported.ADVICE}" if is_unsupported else source.arch.plugin_advice()
        targets = targets_of(source)
        if has_vision_encoder:
            targets = [each for each in targets if LAYOUTS[each].group == "hf"]
        if has_vision_encoder or stack:
            targets += stacks_of(source)
        raise CkptflowError(
            f"target={name} does not support {source.path}: {problem}. "
            f"Its targets are: {', '.join(targets)}.{advice}"
        )
    text_alone = "To convert the text model alone, set source.skip=[vision]."
    if source.vision_problem:
        raise CkptflowError(
            f"{source.path} has a vision encoder that cannot be converted. "
            f"{source.vision_problem}. {text_alone}"
        )
    if has_vision_encoder and not stack and layout.group != "hf":
        choice = ""
        if stacks := stacks_of(source):
            listed = ", ".join(f"target={each}" for each in stacks)
            choice = f" The stacks built on Megatron store it differently, so name one: {listed}."
        raise CkptflowError(
            f"target={name} does not support the vision encoder of {source.path}.{choice} "
            f"{text_alone}"
        )


def _stack_assumption(arch: Architecture, stack: str | None) -> dict[str, str]:
    assumptions = list_assumptions(arch, stack) if isinstance(arch, Decoder) and stack else []
    return {"stack": " and ".join(assumptions)} if assumptions else {}


def _latent_epsilon(source: Description, layout: Layout) -> dict[str, str]:
    """Return an assumption if the target gives latent attention's norms another epsilon.

    transformers gives them 1e-6, and Megatron the model's epsilon. A large change is refused.
    """
    arch = source.arch
    if not isinstance(arch, Decoder) or source.layout not in LAYOUTS:
        return {}
    if not any(arch.blocks_by_layer(LatentAttention)):
        return {}
    old = LAYOUTS[source.layout].latent_norm_eps or arch.norm_eps
    new = layout.latent_norm_eps or arch.norm_eps
    if old == new:
        return {}
    if arch.norm_eps > _SLIGHT_EPSILON:
        raise CkptflowError(
            f"target={layout.name} does not support {source.path}: its latent norms would get an "
            f"epsilon of {new:g} in place of {old:g} (norm_eps), and outputs would change."
        )
    return {
        "latent_eps": f"that the latent norms can have an epsilon of {new:g} in place of {old:g}"
    }


def targets_of(description: Description) -> list[str]:
    """Return the layouts that support a model or, if it has a vision encoder, its text model."""
    return sorted(
        name for name, layout in LAYOUTS.items() if not _why_unsupported(description, layout)
    )


def stacks_of(description: Description) -> list[str]:
    """Return the training stacks that support the whole model."""
    if description.vision_problem:
        return []
    layout = LAYOUTS[STACK_LAYOUT]
    return [stack for stack in STACKS if not _why_unsupported(description, layout, stack)]


def valid_tp_sizes(description: Description, layout: Layout, stack: str | None = None) -> list[int]:
    """Return the TP sizes that fit: none, if the layout has no TP or does not support the model."""
    if (
        "tp" not in layout.list_option_names(stack)
        or _why_unsupported(description, layout, stack)
        or "num_heads" in description.missing_settings
    ):
        return []
    arch = description.arch
    sizes = range(1, min(arch.tp_dimensions().values()) + 1)
    return [tp for tp in sizes if not layout.tp_problem(arch, Options(tp=tp, stack=stack))]


def valid_sizes(description: Description, count: str) -> list[int]:
    """Return the divisors of the setting named ``count``, or [] if Megatron lacks the model.

    For "num_layers" these are the PP sizes with equal stages, and for "num_experts" the EP sizes.
    """
    if not isinstance(description.arch, Decoder) or _why_unsupported(
        description, LAYOUTS["megatron"]
    ):
        return []
    number = getattr(description.arch, count)
    return [size for size in range(1, number + 1) if number % size == 0]


def _why_unsupported(
    description: Description, layout: Layout, stack: str | None = None
) -> str | None:
    """Return the reason why the layout does not support the model, or None if it does.

    Whether it has a place for a vision encoder is asked only of a training ``stack``.
    """
    if not isinstance(description.arch, layout.architectures):
        why = f" ({description.unsupported_reason})" if description.unsupported_reason else ""
        return f"it is a {description.arch.TITLE}{why}"
    if isinstance(description.arch, Unsupported):
        return None
    arch = layout.select_components(description.arch)
    if stack and (problem := layout.stack_problem(arch, stack)):
        return problem
    if not stack and layout.group != "hf":
        arch = arch.without(VISION)
    unplaced = list_unplaced_tensors(layout.rules(arch, Options(stack=stack)), arch)
    if unplaced.keys() == {MTP}:
        return "that layout has no place for its MTP layer, which source.skip=[mtp] leaves out"
    if unplaced:
        names = dict.fromkeys(
            name.format(expert="N") for each in unplaced.values() for name in each
        )
        return f"that layout has no place for {join_first_few(names)}"
    if isinstance(arch, Decoder) and layout.layer_blocks is not None:
        classes = {type(block) for layer in arch.components[TEXT].layers for block in layer}
        if unknown := sorted(each.__name__ for each in classes.difference(layout.layer_blocks)):
            return f"that layout's loader does not have {join_first_few(unknown)}"
    unsupported_values = [
        *layout.unsupported_values(arch),
        *arch.settings_beyond(layout.allowed_settings),
    ]
    if unsupported_values:
        return (
            f"that layout cannot store {' or '.join(unsupported_values)}, and outputs would change"
        )
    return None
