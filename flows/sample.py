"""Write seeded random weights of a model's real shapes, in its publisher's layout.

  python -m flows.sample model=tiny
  python -m flows.sample model=llama13b model.num_layers=6 output.path=/scratch/llama13b

By default they go where `convert model=NAME` looks: under $CKPTFLOW_CHECKPOINTS, else checkpoints/.
"""

from ckptflow.base.errors import CkptflowError
from ckptflow.base.units import show_size
from ckptflow.output.settings import make_target
from ckptflow.report import words
from ckptflow.sample import plan_sample, write_sample
from ckptflow.storage.paths import short_path
from flows.cli import command, config, terminal
from flows.cli.job import facts_in, preset_folder


def sample() -> int:
    arguments = command.parse(command.parser("sample", __doc__ + config.choices_text("model")))
    config.require_only(arguments.overrides, "sample", "model", "output")
    resolved = config.compose(arguments.overrides, arguments.config_dir)
    model, output = resolved["model"], resolved["output"]
    if not model["name"]:
        raise CkptflowError(f"Choose a preset with model=NAME.{config.choices_text('model')}")
    target = make_target(model["layout"], tp=model["shards"], dtype=model["dtype"])
    plan = plan_sample(facts_in(model), target)
    path = output["path"] or str(preset_folder(model["name"]))
    with terminal.Progress("write and checksum", 2 * plan.nbytes) as progress:
        folder, manifest = write_sample(plan, target, path, output["overwrite"], progress.advance)
    layout = words.layout_text(plan.description.layout, plan.description.options)
    terminal.show(
        [
            ("Model", manifest.model),
            ("Sample", f"{short_path(folder)} ({layout}; {show_size(plan.nbytes)})"),
            ("Warning", words.RANDOM_WEIGHTS),
        ]
    )
    return 0


def main() -> None:
    command.run(sample)


if __name__ == "__main__":
    main()
