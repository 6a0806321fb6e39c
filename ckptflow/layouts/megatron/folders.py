"""The folders of a training run: the tracker, the iterations, and each trainer's subfolders."""

import re

from ckptflow.base.errors import CkptflowError
from ckptflow.storage import Place
from ckptflow.storage.files import read_text

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
_ITERATION = re.compile(r"iter_(\d+)")
_NESTED = ("model/huggingface", "huggingface", "model/dist_ckpt", "dist_ckpt", "weights")
_CONSOLIDATED = ("model/consolidated", "consolidated")  # by NeMo Automodel


def _read_tracker(root: Place) -> int | None:
    """Return the iteration in the tracker file, or None for a release."""
    text = read_text(root / TRACKER).strip()
    if text != RELEASE and not re.fullmatch(r"\d{1,18}", text):
        raise CkptflowError(
            f"{root / TRACKER} should hold 'release' or a number, but holds {text[:40]!r}. "
            "Mend it, or set source.path to an iter_* folder."
        )
    return None if text == RELEASE else int(text)


def iteration_name(number: int | None) -> str:
    return RELEASE if number is None else f"iter_{number:07d}"


def tracker_file(number: int | None) -> dict[str, bytes]:
    """Return the name and content of the tracker file for an iteration."""
    return {TRACKER: str(number or RELEASE).encode()}


def list_weight_folders(folder: Place) -> list[Place]:
    """Return the folders that may have the weights, best first, as verl and NeMo 2 nest them."""
    if (folder / TRACKER).is_file() and any(folder.glob("global_step_*/actor")):
        step = folder / f"global_step_{_read_tracker(folder)}"
        if not step.is_dir():
            raise CkptflowError(
                f"{folder / TRACKER} names {step.name}, which is not there. "
                "Set source.path to a global_step_* folder that is."
            )
        folder = step
    if folder.name.startswith("global_step_"):  # verl's name for the model, and SkyRL's
        candidates = (folder / "actor", folder / "policy")
        folder = next((path for path in candidates if path.is_dir()), folder)
    if folder.name == "actor" and (folder / "lora_adapter").is_dir():
        # The whole weights that verl saves beside it lack the adapter.
        return [folder if any(folder.glob("model_world_size_*")) else folder / "lora_adapter"]
    nested = (folder / name for name in (*_NESTED, *_CONSOLIDATED))
    return [folder, *(path for path in nested if path.is_dir())]


def iteration_folder(path: Place) -> Place:
    """Return the iteration's folder that the tracker names, or else the path itself."""
    if not (path / TRACKER).is_file():
        return path
    folder = path / iteration_name(_read_tracker(path))
    if not folder.is_dir() and any(path.glob("global_step_*")):  # verl's tracker has the same name
        return path
    if not folder.is_dir():
        raise CkptflowError(
            f"{path / TRACKER} names {folder.name}, which is not there. "
            "Set source.path to an iter_* folder that is."
        )
    return folder


def run_folder(path: Place) -> Place:
    """Return the folder with the tracker file, given that folder or one of its iterations."""
    if path.is_file():
        path = path.parent.parent if path.parent.name.startswith("mp_rank_") else path.parent
    return path.parent if path.name == RELEASE or _ITERATION.fullmatch(path.name) else path


def settings_folder(path: Place) -> Place:
    """Return the folder under which a trainer keeps its settings, given that of the weights."""
    if path.name == "dist_ckpt":
        return path.parent.parent if path.parent.name == "model" else path.parent
    if path.name == "weights":
        return path.parent
    return run_folder(path)
