"""A training run's folder, and the folders of its steps."""

import re

from ckptflow.storage import Place
from ckptflow.storage.files import read_text

# Trainer, accelerate, verl and DeepSpeed, torchtitan, NeMo Automodel.
_STEP = re.compile(r"(?:checkpoint[-_]|global_step_?|step[-_]|epoch_\d+_step_)(\d{1,18})")
_ITERATION = re.compile(r"iter_(\d{1,18})")
_INSIDE_A_STEP = re.compile(
    r"mp_rank_[\d_]+|pytorch_model_fsdp_\d+|actor|critic|policy|model|weights|huggingface"
    r"|dist_ckpt|consolidated|lora_adapter"
)
# Files that name the last step whose save is complete.
TRACKERS = ("latest_checkpointed_iteration.txt", "latest_ckpt_global_step.txt", "latest")
_LINK = "LATEST"


def step_of(folder: Place) -> int | None:
    """Return the step number in a folder's name, or None if it is not a step's folder."""
    match = _STEP.fullmatch(folder.name)
    return int(match[1]) if match else None


def list_steps_up_to(last: Place) -> list[Place]:
    """Return a step's folder and those of the earlier steps beside it, in the order of training."""
    numbers = {path: iteration_of(path) for path in last.parent.iterdir() if path.is_dir()}
    steps = {number: path for path, number in numbers.items() if number is not None}
    earlier = (number for number in sorted(steps) if number < (iteration_of(last) or 0))
    return [*(steps[number] for number in earlier), last]


def read_latest_step(run: Place) -> int | None:
    """Return the step that the run's LATEST link or tracker file names, if any."""
    if (run / _LINK).is_dir():
        return step_of((run / _LINK).resolve())
    for tracker in (run / name for name in TRACKERS):
        if tracker.is_file() and tracker.size():
            match = re.search(r"\d{1,18}$", read_text(tracker).strip())
            return int(match[0]) if match else None
    return None


def find_enclosing_step(path: Place) -> Place | None:
    """Return the step's folder, given that folder or one directly inside it."""
    return next((folder for folder in (path, path.parent) if step_of(folder) is not None), None)


def find_step_at(path: Place) -> Place | None:
    """Return the step that a path is, or is a part of."""
    # That function looks only at a file's parents, so a made-up file name tests the path itself.
    return find_step_of_weights(path / "weights") or find_step_of_weights(path)


def find_step_of_weights(weights: Place) -> Place | None:
    """Return the folder of the training step that a weight file belongs to, or None.

    The search goes up only through a step's usual subfolders, such as ``mp_rank_00`` or ``actor``.
    """
    for folder in weights.parents:
        if iteration_of(folder) is not None:
            return folder
        if not _INSIDE_A_STEP.fullmatch(folder.name):
            break
    return None


def iteration_of(folder: Place) -> int | None:
    """Return the step number in a folder's name, including Megatron's ``iter_*``."""
    match = _ITERATION.fullmatch(folder.name)
    return int(match[1]) if match else step_of(folder)
