"""Whether a layout can hold a model, and what the output will be. It costs no work per tensor."""

from msgspec import Struct
from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, some
from ckptflow.families import Opaque
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import Layout
from ckptflow.layouts.checkpoint import Description, Options
from ckptflow.output.settings import Target


class Outline(Struct, frozen=True):
    source: Description
    output: Description
    dtype: str


def outline_of(source: Description, target: Target) -> Outline:
    return Outline(source, describe_output(source, target), target.dtype)


def describe_output(source: Description, target: Target) -> Description:
    """The target's architecture and options, or the reason that this model cannot go there."""
    layout = LAYOUTS[target.layout]
    if problem := _refusal(source, layout):
        raise CkptflowError(
            f"target={layout.name} cannot hold {source.path}: {problem}. "
            f"Its targets are: {', '.join(targets_of(source))}."
        )
    arch, options = layout.kept(source.arch), target.options
    source.require_stated(but=layout.needless_facts(options))
    if problem := layout.tp_problem(arch, options):
        valid = ", ".join(map(str, valid_tp_sizes(source, layout)))
        raise CkptflowError(f"target.tp={options.tp} {problem}. Valid sizes: {valid}.")
    unknown = source.unknown_settings
    if layout.source == "hf":
        unknown = [setting for setting in unknown if not setting.kept_in_hf]
    notes = list(source.notes)
    if others := [setting.text for setting in unknown if not setting.may_change_outputs]:
        notes.append(f"Passed over settings that ckptflow does not know: {some(others, 6)}.")
    return replace(
        source,
        layout=layout.name,
        arch=arch,
        options=layout.complete_options(arch, options),
        attachments=replace(
            source.attachments, side_files=layout.side_files(source.attachments.side_files)
        ),
        unknown_settings=unknown,
        notes=notes,
    )


def targets_of(description: Description) -> list[str]:
    return sorted(name for name, layout in LAYOUTS.items() if not _refusal(description, layout))


def valid_tp_sizes(description: Description, layout: Layout) -> list[int]:
    """Empty if the layout cannot hold the model, or has no tensor ranks."""
    if (
        "tp" not in layout.settings
        or _refusal(description, layout)
        or "num_heads" in description.unstated
    ):
        return []
    sizes = range(1, min(description.arch.split_counts().values()) + 1)
    return [tp for tp in sizes if not layout.tp_problem(description.arch, Options(tp=tp))]


def _refusal(description: Description, layout: Layout) -> str | None:
    if not isinstance(description.arch, layout.families):
        why = f" ({description.no_family})" if description.no_family else ""
        return f"it is a {description.arch.TITLE}{why}"
    if isinstance(description.arch, Opaque):
        return None
    arch = layout.kept(description.arch)
    placed = {
        kind for rule in layout.table(arch, Options()).values() for kind in rule.kinds.split()
    }
    if homeless := [kind for kind in arch.KINDS if arch.has(kind) and kind not in placed]:
        return f"that layout has no place for {some(homeless)}"
    if arch.mixes_layers and not layout.mixes_layers:
        return "that layout cannot state layers of several kinds"
    if obstacles := [*layout.obstacles(arch), *arch.settings_beyond(layout.allowed)]:
        return f"that layout cannot state {' or '.join(obstacles)}, and outputs would change"
    return None
