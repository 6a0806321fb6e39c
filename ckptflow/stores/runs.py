"""A training run's folder, and the folders of its steps."""

import re

from ckptflow.base.errors import CkptflowError
from ckptflow.storage import Place
from ckptflow.storage.files import read_text
from ckptflow.stores.rank_indexes import list_indexes

# Trainer, accelerate, verl and DeepSpeed, torchtitan, NeMo Automodel.
_STEP = re.compile(r"(?:checkpoint[-_]|global_step_?|step[-_]|epoch_\d+_step_)(\d{1,18})")
_ITERATION = re.compile(r"iter_(\d{1,18})")
_INSIDE_A_STEP = re.compile(
    r"mp_rank_[\d_]+|pytorch_model_fsdp_\d+|actor|critic|policy|model|weights|huggingface"
    r"|dist_ckpt|consolidated|lora_adapter"
)
# Files that name the last step whose save is complete.
_TRACKERS = ("latest_checkpointed_iteration.txt", "latest_ckpt_global_step.txt", "latest")
_LINK = "LATEST"
_SHARDS = ("*.distcp", "shard-*.safetensors", "*_rank*.pt", "*_rank*.bin")
_WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model.bin*")


def step_of(folder: Place) -> int | None:
    """Return the step number in a folder's name, or None if it is not a step's folder."""
    match = _STEP.fullmatch(folder.name)
    return int(match[1]) if match else None


def last_step(run: Place) -> Place | None:
    """Return the folder of the step that the run records as its latest, or else of the highest."""
    steps = {}
    for path in run.iterdir():
        number = step_of(path)
        if number is not None and path.is_dir():
            steps[number] = path
    if not steps:
        return None
    latest = _read_latest_step(run)
    if latest is None:
        return steps[max(steps)]
    if latest not in steps:
        raise CkptflowError(
            f"{run} names step {latest} as its latest, which is not there. "
            "Set source.path to a step's folder that is."
        )
    return steps[latest]


def list_steps_up_to(last: Place) -> list[Place]:
    """Return a step's folder and those of the earlier steps beside it, in the order of training."""
    numbers = {path: iteration_of(path) for path in last.parent.iterdir() if path.is_dir()}
    steps = {number: path for path, number in numbers.items() if number is not None}
    earlier = (number for number in sorted(steps) if number < (iteration_of(last) or 0))
    return [*(steps[number] for number in earlier), last]


def _read_latest_step(run: Place) -> int | None:
    """Return the step that the run's LATEST link or tracker file names, if any."""
    if (run / _LINK).is_dir():
        return step_of((run / _LINK).resolve())
    for tracker in (run / name for name in _TRACKERS):
        if tracker.is_file() and tracker.size():
            match = re.search(r"\d{1,18}$", read_text(tracker).strip())
            return int(match[0]) if match else None
    return None


def find_enclosing_step(path: Place) -> Place | None:
    """Return the step's folder, given that folder or one directly inside it."""
    return next((folder for folder in (path, path.parent) if step_of(folder) is not None), None)


def is_unfinished(path: Place) -> bool:
    """Return whether a step has shards, but lacks the file that its trainer writes last."""
    step_folder = find_enclosing_step(path)
    has_shards = any(path.glob(subfolder + name) for subfolder in ("", "*/") for name in _SHARDS)
    if step_folder is None or not has_shards:
        return False
    if any(path.glob(pattern) for pattern in _WHOLE_WEIGHTS):
        return False
    chunk_files = [*step_folder.glob("*.distcp"), *step_folder.glob("*/*.distcp")]
    folders = {file.parent for file in chunk_files}
    if not all(index.exists() for folder in folders for index in list_indexes(folder)):
        return True
    if (
        any(step_folder.glob("global_step*")) and not (step_folder / "latest").exists()
    ):  # DeepSpeed under Trainer
        return True
    # The run's tracker names the last complete save, so any later step is unfinished.
    latest = _read_latest_step(step_folder.parent)
    return latest is not None and (step_of(step_folder) or 0) > latest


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
