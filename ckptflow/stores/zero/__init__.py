"""DeepSpeed's ZeRO, stages 1 to 3: flat groups of fp32 master weights, split over the ranks."""

from ckptflow.base.errors import CkptflowError
from ckptflow.base.units import count
from ckptflow.storage import Place
from ckptflow.stores.base import OPTIMIZER_NOTE, Store
from ckptflow.stores.zero import folders, masters
from ckptflow.stores.zero.records import ModelState, read_model_state
from ckptflow.tensors.operations import cast
from ckptflow.tensors.recipes import Tensor


class Zero(Store):
    def find(self, folder: Place) -> list[Place]:
        return folders.list_rank_files(folders.find_tag_folder(folder))

    def root(self, folder: Place) -> Place:
        """Return the config's folder: the run's folder if given a step (DeepSpeed's tag) in it."""
        run_files = (folder.parent / name for name in (folders.LATEST, "zero_to_fp32.py"))
        is_tag = any(folder.glob("*_model_states.pt")) and any(path.is_file() for path in run_files)
        return folder.parent if is_tag and not (folder / "config.json").exists() else folder

    def markers(self, files: list[Place]) -> list[Place]:
        """Return the two files that DeepSpeed writes beside its steps' folders."""
        return [files[0].parent.parent / name for name in (folders.LATEST, "zero_to_fp32.py")]

    def read(self, files: list[Place], notes: list[str]) -> dict[str, Tensor]:
        """Return the fp32 master weights, joined from all ranks, with frozen weights and buffers.

        ``files`` lists the model files, then the optimizer files. Without the latter, return the
        16-bit weights of the model file. Messages for the user are appended to ``notes``.
        """
        model_files = [path for path in files if path.name.endswith("_model_states.pt")]
        optimizer_files = files[len(model_files) :]
        folders.refuse_other_parallelism(files[0].parent)
        model = read_model_state(model_files[0])
        notes += model.notes
        if not optimizer_files:
            notes.append(
                "Took the working weights; ZeRO's fp32 masters are in its optimizer files."
            )
            return dict(model.module)
        partitions = masters.read_partitions(optimizer_files)
        if model_files[0].name == folders.WHOLE_MODEL:
            stage = "1 or 2"
            trained = masters.join_stage_1_or_2(model, partitions)
            frozen = _find_frozen_parameters(model, trained)
        else:
            stage = "3"
            trained = masters.join_stage_3(model, partitions)
            frozen = masters.join_frozen_stage_3(model, model_files)
        notes.append(
            f"Joined the master weights of {count(len(partitions), 'rank')} of ZeRO stage {stage}, "
            "not the 16-bit working weights. A cast by target.dtype gives those."
        )
        notes.append(OPTIMIZER_NOTE)
        return _resolve_aliases(model, trained | _upcast_frozen(frozen, trained, notes))


def _find_frozen_parameters(model: ModelState, trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the frozen parameters of stage 1 or 2.

    Stage 1 does not list them, so they are whatever is neither trained nor a buffer.
    """
    others = trained.keys() | model.buffers | model.aliases.keys()
    return {name: tensor for name, tensor in model.module.items() if name not in others}


def _upcast_frozen(
    frozen: dict[str, Tensor], trained: dict[str, Tensor], notes: list[str]
) -> dict[str, Tensor]:
    """Cast frozen parameters to float32 if they are few, so that the model has one dtype.

    They have no master weights, and so were saved in 16 bits.
    """
    half_precision = {name: t for name, t in frozen.items() if t.dtype in ("bfloat16", "float16")}
    if not half_precision or {tensor.dtype for tensor in trained.values()} != {"float32"}:
        return frozen
    if sum(t.size for t in half_precision.values()) > sum(t.size for t in trained.values()):
        notes.append(
            f"{len(half_precision)} frozen parameters have no master, and stay in 16 bits."
        )
        return frozen
    notes.append(
        f"{len(half_precision)} frozen parameters have no master, and were widened to float32."
    )
    return frozen | {name: cast(tensor, "float32", name) for name, tensor in half_precision.items()}


def _resolve_aliases(model: ModelState, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the model file's tensors, overridden by ``parameters``, with tied weights filled in.

    ``model.aliases`` maps each tied name to the name of the parameter whose values it shares.
    """
    tensors: dict[str, Tensor] = {**model.module, **parameters}
    for alias, owner in model.aliases.items():
        if alias in parameters:  # it has values of its own
            continue
        if owner in tensors:
            tensors[alias] = tensors[owner]
        elif alias in tensors:
            raise CkptflowError(f"{model.path} ties {alias} to {owner}, which it does not hold.")
    return tensors
