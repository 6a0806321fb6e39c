"""Say whether two checkpoints, in any two layouts, hold the same model, and if not, why.

  python -m flows.diff checkpoints/llama13b outputs/llama13b/megatron_tp4
  python -m flows.diff merged.pth hf_model model.num_heads=40

Exit status: 0 same, 1 different, 2 trouble.
"""

from ckptflow.api import read_model
from ckptflow.base.units import count
from ckptflow.checks.diff import diff_models
from ckptflow.report import words
from flows.cli import command, terminal

_MOST_SHOWN = 20


def diff() -> int:
    arguments = command.parse(command.parser("diff", __doc__, "a", "b"))
    paths = arguments.a, arguments.b
    a, b = (read_model(command.source_of(path, arguments, "diff")) for path in paths)
    size = sum(tensor.nbytes for model in (a, b) for tensor in model.tensors.values())
    with terminal.Progress("diff", size) as tick:
        result = diff_models(a, b, tick)
    verdict = f"same model: {count(result.compared, 'tensor')} bit-identical"
    if not result.same:
        counts = count(len(result.tensors), "tensor"), count(len(result.fields), "field")
        verdict = f"different in {' and '.join(counts)}"
    tensors = [("Tensor", f"{each.name}: {each.description}") for each in result.tensors]
    if len(tensors) > _MOST_SHOWN:
        tensors[_MOST_SHOWN:] = [("Tensor", f"... and {len(tensors) - _MOST_SHOWN:,} more")]
    terminal.show(
        [
            ("A", words.source_text(a.description)),
            ("B", words.source_text(b.description)),
            *(("Field", f"{name}: {x} against {y}") for name, (x, y) in result.fields.items()),
            *tensors,
            *(("Note", note) for note in result.notes[:_MOST_SHOWN]),
            *(("Cause", cause) for cause in result.causes),
            ("Verdict", verdict),
        ]
    )
    return int(not result.same)


def main() -> None:
    command.run(diff, trouble=2)


if __name__ == "__main__":
    main()
