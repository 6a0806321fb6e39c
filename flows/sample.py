"""Write seeded random weights of a model's real shapes, in its publisher's layout.

  python -m flows.sample model=tiny
  python -m flows.sample model=llama13b model.num_layers=6 output.path=/scratch/llama13b

By default they go where `convert model=NAME` looks: under $CKPTFLOW_CHECKPOINTS, else checkpoints/.
"""

from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Runner
from ckptflow.output.settings import make_target
from ckptflow.report import words
from ckptflow.sample import random_model, write_sample
from ckptflow.storage import short_path
from flows.cli import command, config, terminal
from flows.cli.job import model_settings_in, preset_folder


def sample() -> int:
    choices = config.choices_text(command.config_dir(), "model")
    arguments = command.parse(command.parser("sample", __doc__ + choices))
    config.require_only(arguments.overrides, "sample", "model", "output")
    resolved = config.compose(arguments.overrides, arguments.config_dir)
    model, output = resolved["model"], resolved["output"]
    if not model["name"]:
        raise CkptflowError(
            f"Choose a preset with model=NAME, from {' '.join(choices.split()[1:])}."
        )
    target = make_target(model["layout"], tp=model["shards"], dtype=model["dtype"])
    weights = random_model(model_settings_in(model), target)
    path = output["path"] or str(preset_folder(model["name"]))
    runner = Runner(progress=terminal.Progress)
    folder, manifest, _ = write_sample(
        weights, target, path, output["overwrite"], runner, output["checksum"]
    )
    terminal.print_lines(
        [
            ("Model", manifest.model),
            ("Sample", f"{short_path(folder)} ({words.output_text(manifest)})"),
            ("Warning", words.RANDOM_WEIGHTS),
        ]
    )
    terminal.answer({"output": str(folder), "error": None, "manifest": manifest})
    return 0


def main() -> None:
    command.run(sample)


if __name__ == "__main__":
    main()
