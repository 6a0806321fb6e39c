"""Checks that a layout supports a model, and describes the output. It does no work per tensor."""

from msgspec import Struct
from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, bullets, join_first_few
from ckptflow.blocks.latent_attention import LatentAttention
from ckptflow.families import Decoder, Unsupported
from ckptflow.families.decoder import MTP
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import Layout
from ckptflow.layouts.checkpoint import Description, Options
from ckptflow.layouts.table import list_unplaced_tensors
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
    if problem := _why_unsupported(source, layout):
        is_unsupported = isinstance(source.arch, Unsupported)
        advice = f" {Unsupported.ADVICE}" if is_unsupported else source.arch.plugin_advice()
        raise CkptflowError(
            f"target={layout.name} does not support {source.path}: {problem}. "
            f"Its targets are: {', '.join(targets_of(source))}.{advice}"
        )
    if source.has_vision_encoder:
        raise CkptflowError(
            f"target={layout.name} does not support the vision encoder of {source.path}. To "
            "convert the text model alone, set source.skip=[vision]."
        )
    arch, options = layout.select_components(source.arch), target.options
    source.require_settings(but=layout.optional_settings(options))
    if problem := layout.tp_problem(arch, options):
        valid = ", ".join(map(str, valid_tp_sizes(source, layout)))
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
            layout.complete_options(arch, options), **changes.requested_changes(options)
        ),
        attachments=replace(
            source.attachments,
            extra_files=layout.supported_extra_files(source.attachments.extra_files),
        ),
        unknown_settings=unknown_settings,
        assumptions_by_setting=source.assumptions_by_setting | _latent_epsilon(source, layout),
        notes=notes,
    )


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
    return sorted(
        name for name, layout in LAYOUTS.items() if not _why_unsupported(description, layout)
    )


def valid_tp_sizes(description: Description, layout: Layout) -> list[int]:
    """Return the TP sizes that fit: none, if the layout has no TP or does not support the model."""
    if (
        "tp" not in layout.option_names
        or _why_unsupported(description, layout)
        or "num_heads" in description.missing_settings
    ):
        return []
    sizes = range(1, min(description.arch.tp_dimensions().values()) + 1)
    return [tp for tp in sizes if not layout.tp_problem(description.arch, Options(tp=tp))]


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


def _why_unsupported(description: Description, layout: Layout) -> str | None:
    """Return the reason why the layout does not support the model, or None if it does."""
    if not isinstance(description.arch, layout.architectures):
        why = f" ({description.unsupported_reason})" if description.unsupported_reason else ""
        return f"it is a {description.arch.TITLE}{why}"
    if isinstance(description.arch, Unsupported):
        return None
    arch = layout.select_components(description.arch)
    unplaced = list_unplaced_tensors(layout.rules(arch, Options()), arch)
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
