"""What a person finds on a run's page in the Prefect UI."""

import base64
import re
from collections import Counter

from prefect.artifacts import create_image_artifact, create_markdown_artifact

from ckptflow.base.units import show_size
from ckptflow.families.base import kind_of
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Description
from ckptflow.output.manifest import Manifest
from ckptflow.output.plan import Plan
from ckptflow.report import words
from ckptflow.report.rank_picture import rank_picture
from ckptflow.storage import Place

_MOST_ROWS = 600


def code(text: str) -> str:
    """Markdown that shows any text as it is, in a table too."""
    text = words.printable(text).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def table(header: list[str], rows: list[list[str]]) -> str:
    cells = [[code(cell) if cell else "" for cell in row] for row in rows[:_MOST_ROWS]]
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *cells)]
    more = f"\n\nAnd {len(rows) - _MOST_ROWS:,} more." if len(rows) > _MOST_ROWS else ""
    return "\n".join(lines) + more


def _keys_by_kind(description: Description) -> dict[str, str]:
    keys: dict[str, str] = {}
    for entry in LAYOUTS[description.layout].entries(description.arch, description.options):
        for kind in {kind_of(part.name) for part in entry.parts} - keys.keys():
            keys[kind] = kind_of(re.sub(r"^model\d*/", "", entry.key))
    return keys


def describe_plan(plan: Plan) -> None:
    before, after = _keys_by_kind(plan.source), _keys_by_kind(plan.output)
    shapes = plan.source.arch.shapes()
    example = {kind_of(name): shape for name, shape in shapes.items()}
    # Two columns whose cells can wrap: the UI lets a wider table run under its side panel.
    rows = [
        [
            f"{kind} {list(example[kind])} x{count}",
            f"{before[kind]} -> {after.get(kind, 'left out')}",
        ]
        for kind, count in Counter(map(kind_of, shapes)).items()
    ]
    header = [
        "Logical tensor, shape and count",
        f"{plan.source.layout} to {plan.output.layout}",
    ]
    create_markdown_artifact(table(header, rows), "name-mapping", "One row for each kind of tensor")
    picture = base64.b64encode(rank_picture(plan).encode()).decode()
    url = f"data:image/svg+xml;base64,{picture}"
    create_image_artifact(url, "ranks", "How the model lies over the files")


def describe_result(folder: Place, manifest: Manifest, up_to_date: bool) -> None:
    rows = [list(line) for line in words.summary(folder, manifest, up_to_date)]
    create_markdown_artifact(table(["", "Conversion"], rows), "summary", "Summary and launch flags")
    if up_to_date:
        return
    files = [[name, show_size(f.stamp.size), f.sha256] for name, f in manifest.files.items()]
    create_markdown_artifact(table(["File", "Size", "SHA-256"], files), "files", "Checksums")
    checks = [list(line) for line in words.verification(manifest)]
    create_markdown_artifact(table(["Check", "Result"], checks), "verification", "What was proven")


def describe_batch(header: list[str], rows: list[list[str]]) -> None:
    create_markdown_artifact(table(header, rows), "batch", "The result of each job")
