"""Tells whether a trainer has finished saving a step."""

import re
import time
from contextlib import suppress

from ckptflow.base.errors import CkptflowError
from ckptflow.storage import Place
from ckptflow.stores.rank_indexes import list_indexes
from ckptflow.stores.runs import (
    TRACKERS,
    find_step_at,
    iteration_of,
    list_steps_up_to,
    read_latest_step,
    step_of,
)

_SHARDS = ("*.distcp", "shard-*.safetensors", "*_rank*.pt", "*_rank*.bin")
_WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model.bin*")
_TRAINER_STATE = "trainer_state.json"
_BEFORE_TRAINER_STATE = ("training_args.bin", "rng_state.pth", "rng_state_0.pth")  # Trainer's alone
# What Trainer and accelerate write last, and what a model is not whole without.
_SIGN = re.compile(
    r"trainer_state\.json|random_states_0\.pkl|(adapter_|generation_|(pre)?processor_)?config\.json"
    r"|tokenizer(_config)?\.(json|model)|vocab\.json|merges\.txt|chat_template\.jinja"
)
FRESH_SECONDS = 600


def last_step(run: Place) -> Place | None:
    """Return the step that the run records as its latest, or else its highest finished one."""
    steps = {}
    for path in run.iterdir():
        number = step_of(path)
        if number is not None and path.is_dir():
            steps[number] = path
    if not steps:
        return None
    latest = read_latest_step(run)
    if latest is None:
        highest_first = [steps[number] for number in sorted(steps, reverse=True)]
        return next((step for step in highest_first if not is_unfinished(step)), highest_first[0])
    if latest not in steps:
        raise CkptflowError(
            f"{run} names step {latest} as its latest, which is not there. "
            "Set source.path to a step's folder that is."
        )
    return steps[latest]


def is_unfinished(path: Place) -> bool:
    """Return whether a step lacks its trainer's sign that it is complete.

    ``path`` is the step's folder, or one in it. Where a trainer has no such sign, the step must
    have the tokenizer and config files of the step before it.
    """
    step = find_step_at(path)
    if step is None:
        return False
    if is_past_tracker(step):
        return True
    if not step.is_dir() or _has_trainer_state(step):
        return False
    names = {each.name for each in step.iterdir()}
    if not names.isdisjoint((_TRAINER_STATE, *_BEFORE_TRAINER_STATE)) and is_fresh(step):
        return True
    return _lacks_index(path, step) or bool(_list_signs_before(step) - names)


def is_past_tracker(step: Place) -> bool:
    """Return whether a step is later than the one that its run names as the last complete save."""
    tracker = step.parent / TRACKERS[0]
    if step.name.startswith("iter_") and tracker.is_file():  # it may be empty, or say "release"
        return (iteration_of(step) or 0) > (read_latest_step(step.parent) or 0)
    latest = read_latest_step(step.parent)
    return latest is not None and (iteration_of(step) or 0) > latest


def has_sign(step: Place) -> bool:
    """Return whether a step's trainer has marked it as complete."""
    is_tracked = read_latest_step(step.parent) is not None and iteration_of(step) is not None
    return not is_past_tracker(step) if is_tracked else _has_trainer_state(step)


def is_newest(step: Place) -> bool:
    numbers = (iteration_of(each) or 0 for each in step.parent.iterdir())
    return (iteration_of(step) or 0) >= max(numbers, default=0)


def _has_trainer_state(step: Place) -> bool:
    """Return whether transformers' Trainer has begun its last file, and so ended all others."""
    return (step / _TRAINER_STATE).is_file() and bool((step / _TRAINER_STATE).size())


def _lacks_index(path: Place, step: Place) -> bool:
    """Return whether a step has only shards, and not the file that is written after them."""
    has_shards = any(path.glob(subfolder + name) for subfolder in ("", "*/") for name in _SHARDS)
    if not has_shards or any(path.glob(pattern) for pattern in _WHOLE_WEIGHTS):
        return False
    folders = {file.parent for file in (*step.glob("*.distcp"), *step.glob("*/*.distcp"))}
    if not all(index.exists() for folder in folders for index in list_indexes(folder)):
        return True
    return any(step.glob("global_step*")) and not (step / "latest").exists()  # DeepSpeed


def _list_signs_before(step: Place) -> set[str]:
    """Return the names of the files that show the step before this one to be complete."""
    *earlier, _ = list_steps_up_to(step)
    if not earlier or step.name.startswith("iter_"):
        return set()
    with suppress(FileNotFoundError):  # the trainer is deleting it
        return {each.name for each in earlier[-1].iterdir() if _SIGN.fullmatch(each.name)}
    return set()


def is_fresh(step: Place) -> bool:
    """Return whether a step changed so lately that its trainer may still be at work on it."""
    if step.is_remote:  # which has no times, so go by whether the run has moved on
        return is_newest(step)
    try:
        paths = [step, *(step / name for name in step.listing())]
        changed_at = max(path.stamp().mtime_ns for path in paths if path.is_file() or path == step)
    except FileNotFoundError:
        return True
    return time.time() - changed_at / 1e9 < FRESH_SECONDS
