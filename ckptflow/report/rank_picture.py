"""Draws an SVG of how a model is split over files: a bar for each, coloured by kind of tensor."""

import itertools
import re
from collections.abc import Iterator
from html import escape

from ckptflow.base.text import printable
from ckptflow.base.units import show_size
from ckptflow.containers.base import FileSpec
from ckptflow.layouts import LAYOUTS
from ckptflow.output.plan import Plan
from ckptflow.report.words import layout_text

_COLOURS = {
    "embedding and head": "#d98c21",
    "attention": "#3b7dd8",
    "MLP": "#2f9e77",
    "experts": "#9563c7",
    "other": "#8a8f98",
}
_GROUPS = {
    "embedding and head": r"(^|\.)(embed|head|positions)$",
    "experts": r"\.experts\.",
    "attention": r"\.([qkvo]|(q|kv)_(down|up)|latent_[qo]|delta_\w)$",
    "MLP": r"\.(gate|up|down)$",
}
_ITERATION = re.compile(r"^(release|iter_\d+)/")
_CODES_SUFFIX = re.compile(r"_(packed|blocks)$")
_MAX_FILES = 64
_WIDTH = 600  # as wide as the UI shows it, so it is not shrunk
_ROW_HEIGHT = 48
_MARGIN = 12


def _describe_indices(label: str, names: set[str]) -> list[str]:
    """Return the numbers after ``label`` in tensor names, as ["layers 0-3, 8"], or [] if none.

    ``label`` is "layers" or "experts".
    """
    matches = (re.search(rf"{label}\.(\d{{1,6}})\.", name) for name in names)
    numbers = sorted({int(match[1]) for match in matches if match})
    ranges = []
    # Within a run of consecutive numbers, a number minus its position is constant.
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        ranges.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return [f"{label} {', '.join(ranges)}"] if ranges else []


def _colour_group(name: str) -> str:
    for group, pattern in _GROUPS.items():
        if re.search(pattern, name):
            return group
    return "other"


def _svg_text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}">{escape(printable(text))}</text>'


def _svg_box(x: float, y: float, width: float, group: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y - 13}" width="{width:.1f}" height="17" fill="{_COLOURS[group]}"/>'
    )


def rank_picture(plan: Plan) -> str:
    """Return an SVG with a bar for each weight file of a plan, coloured by kind of tensor."""
    description = plan.output
    layout, arch, options = LAYOUTS[description.layout], description.arch, description.options
    entries = layout.entries_to_write(arch, options)
    rename = layout.build_key_renamer(arch, options)
    files = plan.weights[:_MAX_FILES]
    # A rank is named by its file's path within the iteration, or "" if the layout has no ranks.
    ranks = {"", *(_ITERATION.sub("", file.name) for file in files)}
    logical_names = {
        (entry.rank, rename(entry.key)): entry.name for entry in entries if entry.rank in ranks
    }

    def list_logical_names(file: FileSpec) -> Iterator[str]:
        """Yield ckptflow's layout-independent name for each tensor of a file."""
        rank, name = _ITERATION.sub("", file.name), ""
        for item in file.items:
            key = _CODES_SUFFIX.sub("", "/".join(item.key))
            # A quantised weight's scales have no entry, and follow its codes.
            name = logical_names.get((rank, key)) or logical_names.get(("", key)) or name
            yield name

    pixels_per_byte = (_WIDTH - 2 * _MARGIN) / max(plan.sizes[file.name] for file in files)
    truncation_note = (
        f"; the first {len(files)} of {len(plan.weights)} files" if files != plan.weights else ""
    )
    elements = [
        _svg_text(_MARGIN, 24, arch.summary()),
        _svg_text(_MARGIN, 44, layout_text(description.layout, options) + truncation_note),
    ]
    for number, group in enumerate(_COLOURS):  # the legend
        x = 92 + number * 104 if number else _MARGIN  # the first label is the longest
        elements += [_svg_box(x, 72, 14, group), _svg_text(x + 20, 72, group)]
    for row, file in enumerate(files):
        y, left = 108 + row * _ROW_HEIGHT, float(_MARGIN)
        sizes, names = dict.fromkeys(_COLOURS, 0), set()
        for item, name in zip(file.items, list_logical_names(file), strict=True):
            names.add(name)
            sizes[_colour_group(name)] += item.nbytes
        for group, size in sizes.items():
            elements.append(_svg_box(left, y + 20, size * pixels_per_byte, group))
            left += size * pixels_per_byte
        indices = _describe_indices("layers", names) + _describe_indices("experts", names)
        label = "; ".join([show_size(plan.sizes[file.name]), *indices])
        name = _ITERATION.sub("", file.name).removesuffix("/model_optim_rng.pt")
        elements.append(_svg_text(_MARGIN, y, f"{name}: {label}"))
    height = 96 + len(files) * _ROW_HEIGHT
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="14"><rect width="100%" height="100%" fill="white"/>'
        f"{''.join(elements)}</svg>"
    )
