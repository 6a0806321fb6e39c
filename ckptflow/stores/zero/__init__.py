"""DeepSpeed's ZeRO, stages 1 to 3: fp32 masters in flat groups, cut over the ranks."""

from ckptflow.base.errors import CkptflowError
from ckptflow.base.units import count
from ckptflow.storage import Place
from ckptflow.stores.base import OPTIMIZER_NOTE, Store
from ckptflow.stores.zero import folders, masters
from ckptflow.stores.zero.records import ModelState, read_model_state
from ckptflow.tensors.recipes import Tensor, cast


class Zero(Store):
    def find(self, folder: Place) -> list[Place]:
        return folders.files_of(folders.tag_folder(folder))

    def root(self, folder: Place) -> Place:
        above = (folder.parent / name for name in (folders.LATEST, "zero_to_fp32.py"))
        is_tag = any(folder.glob("*_model_states.pt")) and any(path.is_file() for path in above)
        return folder.parent if is_tag and not (folder / "config.json").exists() else folder

    def markers(self, files: list[Place]) -> list[Place]:
        return [files[0].parent.parent / name for name in (folders.LATEST, "zero_to_fp32.py")]

    def read(self, files: list[Place], notes: list[str]) -> dict[str, Tensor]:
        model_files = [path for path in files if path.name.endswith("_model_states.pt")]
        optimizer_files = files[len(model_files) :]
        folders.refuse_other_splits(files[0].parent)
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
            trained = masters.before_stage_3(model, partitions)
            frozen = _frozen_whole(model, trained)
        else:
            stage = "3"
            trained = masters.at_stage_3(model, partitions)
            frozen = masters.frozen_at_stage_3(model, model_files)
        notes.append(
            f"Joined the master weights of {count(len(partitions), 'rank')} of ZeRO stage {stage}, "
            "not the 16-bit working weights. A cast by target.dtype gives those."
        )
        notes.append(OPTIMIZER_NOTE)
        return _with_aliases(model, trained | _widened(frozen, trained, notes))


def _frozen_whole(model: ModelState, trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """Stage 1 does not list them, so they are whatever is neither trained nor a buffer."""
    others = trained.keys() | model.buffers | model.aliases.keys()
    return {name: tensor for name, tensor in model.module.items() if name not in others}


def _widened(
    frozen: dict[str, Tensor], trained: dict[str, Tensor], notes: list[str]
) -> dict[str, Tensor]:
    """Frozen parameters have no master. A few are widened, so that the model has one dtype."""
    narrow = {name: t for name, t in frozen.items() if t.dtype in ("bfloat16", "float16")}
    if not narrow or {tensor.dtype for tensor in trained.values()} != {"float32"}:
        return frozen
    if sum(t.size for t in narrow.values()) > sum(t.size for t in trained.values()):
        notes.append(f"{len(narrow)} frozen parameters have no master, and stay in 16 bits.")
        return frozen
    notes.append(f"{len(narrow)} frozen parameters have no master, and were widened to float32.")
    return frozen | {name: cast(tensor, "float32", name) for name, tensor in narrow.items()}


def _with_aliases(model: ModelState, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {**model.module, **parameters}
    for alias, owner in model.aliases.items():
        if alias in parameters:  # it has values of its own
            continue
        if owner in tensors:
            tensors[alias] = tensors[owner]
        elif alias in tensors:
            raise CkptflowError(f"{model.path} ties {alias} to {owner}, which it does not hold.")
    return tensors
