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
    match = _STEP.fullmatch(folder.name)
    return int(match[1]) if match else None


def last_step(run: Place) -> Place | None:
    """The step that the run names as its latest, or else the highest."""
    steps = {
        n: path for path in run.iterdir() if (n := step_of(path)) is not None and path.is_dir()
    }
    if not steps:
        return None
    number = _latest(run)
    if number is not None and number not in steps:
        raise CkptflowError(
            f"{run} names step {number} as its latest, which is not there. "
            "Set source.path to a step's folder that is."
        )
    return steps[max(steps) if number is None else number]


def _latest(run: Place) -> int | None:
    if (run / _LINK).is_dir():
        return step_of((run / _LINK).resolve())
    for tracker in (run / name for name in _TRACKERS):
        if tracker.is_file() and tracker.size():
            match = re.search(r"\d{1,18}$", read_text(tracker).strip())
            return int(match[0]) if match else None
    return None


def step_around(path: Place) -> Place | None:
    """A step's folder, given it or a folder in it."""
    return next((folder for folder in (path, path.parent) if step_of(folder) is not None), None)


def unfinished(path: Place) -> bool:
    """Whether a step has shards, and the trainer has yet to write what it writes last."""
    step = step_around(path)
    has_shards = any(path.glob(below + name) for below in ("", "*/") for name in _SHARDS)
    if step is None or not has_shards or any(map(path.glob, _WHOLE_WEIGHTS)):
        return False
    chunk_files = [*step.glob("*.distcp"), *step.glob("*/*.distcp")]
    folders = {file.parent for file in chunk_files}
    if not all(index.exists() for folder in folders for index in list_indexes(folder)):
        return True
    if any(step.glob("global_step*")) and not (step / "latest").exists():  # DeepSpeed under Trainer
        return True
    latest = _latest(step.parent)
    return latest is not None and (step_of(step) or 0) > latest


def step_holding(weights: Place) -> Place | None:
    """The folder of the training step that a weight file is of."""
    for folder in weights.parents:
        if iteration_of(folder) is not None:
            return folder
        if not _INSIDE_A_STEP.fullmatch(folder.name):
            break
    return None


def iteration_of(folder: Place) -> int | None:
    """Megatron's steps too."""
    match = _ITERATION.fullmatch(folder.name)
    return int(match[1]) if match else step_of(folder)
