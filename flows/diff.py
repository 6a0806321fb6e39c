"""Say whether two checkpoints, in any two layouts, hold the same model, and if not, why.

  python -m flows.diff checkpoints/llama13b outputs/llama13b/megatron_tp4
  python -m flows.diff merged.pth hf_model model.num_heads=40

Exit status: 0 same, 1 different, 2 trouble.
"""

import math

from msgspec.structs import asdict

from ckptflow.api import read_model
from ckptflow.base.units import count
from ckptflow.checks import divergence
from ckptflow.checks.diff import ComponentDifference, Diff, diff_models
from ckptflow.report import words
from flows.cli import command, terminal

_MAX_LINES = 20


def _change_suffix(relative: float) -> str:
    return f" (relative change {relative:.3g})" if math.isfinite(relative) else ""


def _verdict(result: Diff, tolerance: float | None) -> str:
    tensors, fields = count(len(result.tensors), "tensor"), count(len(result.fields), "field")
    if not result.same:
        return f"different in {tensors} and {fields}"
    if result.tensors:
        return f"not identical, but within a relative change of {tolerance:g}: {tensors} differ"
    return f"same model: {count(result.compared, 'tensor')} bit-identical"


def _describe(component: ComponentDifference) -> str:
    tensors = count(component.tensors, "tensor")
    if component.only_in:
        return f"{component.name}: only in {component.only_in} ({tensors})"
    if component.changed:
        return f"{component.name}: {component.changed:,} of {tensors} differ"
    return f"{component.name}: {tensors} bit-identical"


def _truncate(lines: words.Lines, limit: int | None) -> words.Lines:
    if limit is None or len(lines) <= limit:
        return lines
    label = lines[0][0]
    return [*lines[:limit], (label, f"... and {len(lines) - limit:,} more; see --all")]


def diff() -> int:
    parser = command.parser("diff", __doc__, "a", "b")
    parser.add_argument("--all", action="store_true", help="list every tensor and layer")
    parser.add_argument(
        "--tolerance",
        type=float,
        help="the relative change up to which a tensor counts as the same",
    )
    arguments = command.parse(parser)
    paths = arguments.a, arguments.b
    limit = None if arguments.all else _MAX_LINES
    a, b = (read_model(command.parse_source(path, arguments, "diff")) for path in paths)
    size = sum(tensor.nbytes for model in (a, b) for tensor in model.tensors.values())
    with terminal.Progress("diff", size) as tick:
        result = diff_models(a, b, tick, arguments.tolerance)
    tensors = sorted(result.tensors, key=lambda each: -each.relative)
    layers = sorted(result.layers, key=lambda each: -each.relative)
    verdict = _verdict(result, arguments.tolerance)
    assumptions = dict.fromkeys(a.description.class_assumptions + b.description.class_assumptions)
    if result.same and assumptions:
        verdict += f", assuming {', '.join(assumptions)}"
    tensors_json = [
        {key: value for key, value in asdict(each).items() if key != "squares"} for each in tensors
    ]
    terminal.answer(asdict(result) | {"tensors": tensors_json, "verdict": verdict, "error": None})
    tensor_lines = [
        ("Tensor", f"{each.name}: {each.description}{_change_suffix(each.relative)}")
        for each in tensors
    ]
    layer_lines = [
        (
            "Layer",
            f"{each.name}: {each.changed} of {each.tensors} differ{_change_suffix(each.relative)}",
        )
        for each in layers
    ]
    has_several = len(result.components) > 1
    terminal.print_lines(
        [
            ("A", words.source_text(a.description)),
            ("B", words.source_text(b.description)),
            *(("Field", f"{name}: {x} against {y}") for name, (x, y) in result.fields.items()),
            *(("Component", _describe(each)) for each in result.components if has_several),
            *_truncate(tensor_lines, limit),
            *_truncate(layer_lines, limit),
            *_truncate([("Note", note) for note in result.notes], limit),
            *(
                ("Warning", f"{side}: {text}")
                for side, found in result.non_finite.items()
                for text in divergence.describe(found)
            ),
            *(("Cause", cause) for cause in result.causes),
            ("Verdict", verdict),
        ]
    )
    return int(not result.same)


def main() -> None:
    command.run(diff, trouble=2)


if __name__ == "__main__":
    main()
