"""Say whether two checkpoints, in any two layouts, hold the same model, and if not, why.

  python -m flows.diff checkpoints/llama13b outputs/llama13b/megatron_tp4
  python -m flows.diff merged.pth hf_model model.num_heads=40

Exit status: 0 same, 1 different, 2 trouble.
"""

import math

from msgspec.structs import asdict

from ckptflow.api import read_model
from ckptflow.base.units import count
from ckptflow.checks.diff import Diff, diff_models
from ckptflow.report import words
from flows.cli import command, terminal

_MOST_SHOWN = 20


def _moved(relative: float) -> str:
    return f" (relative change {relative:.3g})" if math.isfinite(relative) else ""


def _verdict(result: Diff, tolerance: float | None) -> str:
    tensors, fields = count(len(result.tensors), "tensor"), count(len(result.fields), "field")
    if not result.same:
        return f"different in {tensors} and {fields}"
    if result.tensors:
        return f"not identical, but within a relative change of {tolerance:g}: {tensors} differ"
    return f"same model: {count(result.compared, 'tensor')} bit-identical"


def _first(lines: words.Lines, most: int | None) -> words.Lines:
    if most is None or len(lines) <= most:
        return lines
    return [*lines[:most], (lines[0][0], f"... and {len(lines) - most:,} more; see --all")]


def diff() -> int:
    parser = command.parser("diff", __doc__, "a", "b")
    parser.add_argument("--all", action="store_true", help="list every tensor and layer")
    parser.add_argument(
        "--tolerance",
        type=float,
        help="the relative change up to which a tensor counts as the same",
    )
    arguments = command.parse(parser)
    paths, most = (arguments.a, arguments.b), None if arguments.all else _MOST_SHOWN
    a, b = (read_model(command.source_of(path, arguments, "diff")) for path in paths)
    size = sum(tensor.nbytes for model in (a, b) for tensor in model.tensors.values())
    with terminal.Progress("diff", size) as tick:
        result = diff_models(a, b, tick, arguments.tolerance)
    tensors = sorted(result.tensors, key=lambda each: -each.relative)
    layers = sorted(result.layers, key=lambda each: -each.relative)
    verdict = _verdict(result, arguments.tolerance)
    listed = [{k: v for k, v in asdict(each).items() if k != "squares"} for each in tensors]
    terminal.answer(asdict(result) | {"tensors": listed, "verdict": verdict, "error": None})
    tensor_lines = [("Tensor", f"{t.name}: {t.description}{_moved(t.relative)}") for t in tensors]
    layer_lines = [
        ("Layer", f"{each.name}: {each.changed} of {each.tensors} differ{_moved(each.relative)}")
        for each in layers
    ]
    terminal.show(
        [
            ("A", words.source_text(a.description)),
            ("B", words.source_text(b.description)),
            *(("Field", f"{name}: {x} against {y}") for name, (x, y) in result.fields.items()),
            *_first(tensor_lines, most),
            *_first(layer_lines, most),
            *_first([("Note", note) for note in result.notes], most),
            *(("Cause", cause) for cause in result.causes),
            ("Verdict", verdict),
        ]
    )
    return int(not result.same)


def main() -> None:
    command.run(diff, trouble=2)


if __name__ == "__main__":
    main()
