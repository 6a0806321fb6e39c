"""The files of a DeepSpeed checkpoint."""

import re

from ckptflow.base.errors import CkptflowError, IncompleteError, join_first_few
from ckptflow.containers import read_tree
from ckptflow.containers.state_dict import children
from ckptflow.storage import Place
from ckptflow.storage.files import read_text
from ckptflow.stores.base import require_rank_files
from ckptflow.stores.zero.records import read_partition

LATEST = "latest"
WHOLE_MODEL = "mp_rank_00_model_states.pt"  # stage 3 has one for each rank instead
_MODEL = re.compile(rf"zero_pp_rank_\d{{1,5}}_{WHOLE_MODEL}")
_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_\d{1,5}_mp_rank_00_optim_states\.pt")
_OTHER_PARALLELISM = {
    r"(.*_)?expp?(ert)?_.*_states\.pt": "DeepSpeed's expert parallelism",
    r"layer_\d+-.*model_states\.pt": "DeepSpeed's pipeline parallelism",
    r"(.*_)?mp_rank_(?!00_)\d+_\w+_states\.pt": "model parallelism",
}


def find_tag_folder(folder: Place) -> Place:
    """Return the step's folder that the file ``latest`` names, or else the folder itself."""
    if not (folder / LATEST).is_file() or not any(folder.glob("*/*_states.pt")):
        return folder
    tag = read_text(folder / LATEST).strip()
    if tag not in (path.name for path in folder.iterdir() if path.is_dir()):
        raise CkptflowError(
            f"{folder / LATEST} names {tag[:80]!r}, which is not there. "
            "Set source.path to a step's folder that is."
        )
    return folder / tag


def list_rank_files(folder: Place) -> list[Place]:
    """Return a ZeRO checkpoint's model files, then its optimizer files, each in rank order.

    Return an empty list if the folder is no ZeRO checkpoint, and raise if a file is missing.
    """
    names = [path.name for path in folder.glob("*_states.pt")]
    models = [name for name in names if _MODEL.fullmatch(name)]
    optimizers = [name for name in names if _OPTIMIZER.fullmatch(name)]
    if WHOLE_MODEL in names:
        if not is_zero_model_file(folder / WHOLE_MODEL):
            return []
    elif not models and not optimizers:
        return []
    refuse_other_parallelism(folder)
    if not optimizers:
        if models:
            raise IncompleteError(
                f"{folder} lacks the *_optim_states.pt files, where ZeRO-3 keeps the weights. "
                "Copy them too."
            )
        return [folder / WHOLE_MODEL]
    ranks = range(read_partition(folder / optimizers[0]).ranks)
    prefix = optimizers[0].partition("zero_pp_rank_")[0]  # "bf16_" or nothing
    expected = [f"zero_pp_rank_{rank}_{WHOLE_MODEL}" for rank in ranks] if models else [WHOLE_MODEL]
    expected += [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in ranks]
    present = [*models, *optimizers]
    if WHOLE_MODEL in names:
        present.append(WHOLE_MODEL)
    return require_rank_files(folder, expected, present)


def is_zero_model_file(path: Place) -> bool:
    """Return whether this is the single model file of ZeRO stage 1 or 2.

    CodeGeeX's Megatron checkpoint has the same file name, but has a ``language_model`` inside.
    """
    tree = read_tree(path) if path.name == WHOLE_MODEL else None
    if not isinstance(tree, dict) or "param_shapes" not in tree:
        return False
    return "language_model" not in (children(tree.get("module")) or {})


def refuse_other_parallelism(folder: Place) -> None:
    for pattern, parallelism in _OTHER_PARALLELISM.items():
        names = [path.name for path in folder.iterdir() if re.fullmatch(pattern, path.name)]
        if names:
            raise CkptflowError(
                f"{folder} was saved with {parallelism} ({join_first_few(names, 1)}), which is not "
                "supported. Only ZeRO's data parallel shards can be joined."
            )
