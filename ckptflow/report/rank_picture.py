"""An SVG of how a model lies over its files: a bar for each, coloured by what it holds."""

import itertools
import re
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
_MOST_FILES, _ROW, _WIDTH, _MARGIN = (
    64,
    48,
    600,
    12,
)  # as wide as the UI shows it, so it is not shrunk


def _span(label: str, pattern: str, names: set[str]) -> list[str]:
    numbers = sorted({int(m[1]) for name in names if (m := re.search(pattern, name))})
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return [f"{label} {', '.join(spans)}"] if spans else []


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}">{escape(printable(text))}</text>'


def _box(x: float, y: float, width: float, group: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y - 13}" width="{width:.1f}" height="17" fill="{_COLOURS[group]}"/>'
    )


def rank_picture(plan: Plan) -> str:
    description = plan.output
    entries = LAYOUTS[description.layout].entries(description.arch, description.options)
    files = plan.weights[:_MOST_FILES]
    ranks = {"", *(_ITERATION.sub("", file.name) for file in files)}
    logical = {(entry.rank, entry.key): entry.name for entry in entries if entry.rank in ranks}

    def name_in(file: FileSpec, key: tuple[str, ...]) -> str:
        joined = "/".join(key)
        rank = _ITERATION.sub("", file.name)
        return logical.get((rank, joined)) or logical["", joined]

    scale = (_WIDTH - 2 * _MARGIN) / max(plan.sizes[file.name] for file in files)
    more = f"; the first {len(files)} of {len(plan.weights)} files" if files != plan.weights else ""
    layout = layout_text(description.layout, description.options)
    shapes = [_text(_MARGIN, 24, description.arch.summary()), _text(_MARGIN, 44, layout + more)]
    for number, group in enumerate(_COLOURS):
        x = 92 + number * 104 if number else _MARGIN  # the first label is the longest
        shapes += [_box(x, 72, 14, group), _text(x + 20, 72, group)]
    for row, file in enumerate(files):
        y, left = 108 + row * _ROW, float(_MARGIN)
        sizes, names = dict.fromkeys(_COLOURS, 0), set()
        for item in file.items:
            names.add(name := name_in(file, item.key))
            group = next((g for g, pattern in _GROUPS.items() if re.search(pattern, name)), "other")
            sizes[group] += item.nbytes
        for group, size in sizes.items():
            shapes.append(_box(left, y + 20, size * scale, group))
            left += size * scale
        held = _span("layers", r"layers\.(\d{1,6})\.", names) + _span(
            "experts", r"experts\.(\d{1,6})\.", names
        )
        label = "; ".join([show_size(plan.sizes[file.name]), *held])
        name = _ITERATION.sub("", file.name).removesuffix("/model_optim_rng.pt")
        shapes.append(_text(_MARGIN, y, f"{name}: {label}"))
    height = 96 + len(files) * _ROW
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="14"><rect width="100%" height="100%" fill="white"/>'
        f"{''.join(shapes)}</svg>"
    )
