"""Megatron-FSDP's ``fsdp_dtensor``: a plain distributed checkpoint with the names of one rank."""

import re
from collections.abc import Iterable
from typing import Any

from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.containers.distributed import INDEX, Index
from ckptflow.containers.state_dict import strip_wrappers
from ckptflow.families import registry
from ckptflow.layouts.base import ParsedFiles, existing
from ckptflow.layouts.checkpoint import Options
from ckptflow.layouts.megatron import (
    dist,
    folders,
    hybrid,
    key_variants,
    reading,
    tables,
    training_records,
)
from ckptflow.model.mappings import Args
from ckptflow.model.rule import RANKS, Rules
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.storage.files import pieces_of
from ckptflow.stores.dcp import refuse_copied_files
from ckptflow.tensors.operations import concat
from ckptflow.tensors.recipes import Tensor

_MODEL = "model."
_MEGATRON_KEY = re.compile(rb"model\.(module\.)*decoder\.layers\.\d+\.self_attention\.linear_")
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")


class MegatronFsdp(dist.MegatronDist):
    """A source only: ckptflow does not write it."""

    name = "megatron_fsdp"
    architectures = ()  # type: ignore[assignment]
    option_names = ()  # type: ignore[assignment]

    def rules(self, arch: Any, options: Options) -> Rules:
        return tables.rank_file_rules(arch, options)

    def find(self, folder: Place) -> list[Place]:
        folder = folders.iteration_folder(folder)
        if existing(folder, dist.MARKER) or not (folder / INDEX).is_file():
            return []
        # A search is far quicker than parsing an index that may be another trainer's.
        is_megatrons = any(map(_MEGATRON_KEY.search, pieces_of(folder / INDEX)))
        return [folder / INDEX, *folder.glob("*.distcp")] if is_megatrons else []

    def markers(self, files: list[Place]) -> list[Place]:
        return []

    def common_state(self, files: list[Place]) -> tuple[dict[Any, Any], Place]:
        return _read_common_state(Index(files[0].parent)), files[0].parent

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        folder = files[0].parent
        index = Index(folder)
        args = training_records.read_args(_read_common_state(index))
        saved = index.tensors(lambda key: key.startswith(_MODEL) and "_extra_state" not in key)
        refuse_copied_files(saved.values())
        saved = strip_wrappers(
            {key.removeprefix(_MODEL): tensor for key, tensor in saved.items()}, folder
        )
        _require_whole_tensors(saved, args, folder)
        tensors = key_variants.normalize_keys(
            _with_gate_and_up_joined(saved),
            local_experts=0,
            is_unpaired=hybrid.has_unpaired_layers(saved, args),
        )
        layers = {match[1] for match in map(_LAYER.match, tensors) if match}
        options = Options(norms=tables.detect_norms(tensors), stage_layers=(len(layers),))
        found = reading.FoundFiles(folder, root, args, is_torch_dist=False, is_wrapped=False)
        parsed = reading.parse_decoder({"": tensors}, [tensors], options, found)
        parsed.notes += reading.training_notes(index.shapes)
        return parsed


def _read_common_state(index: Index) -> dict[Any, Any]:
    return {"args": index.value("args")} if "args" in index else {}


def _with_gate_and_up_joined(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Join gate and up: weight_w and weight_v or, for grouped experts, weight3_w and weight3_v."""
    joined = dict(tensors)
    fused_keys = [key.removesuffix("_w") for key in tensors if key.endswith("_w")]
    for key in fused_keys:
        gate, up = tensors[f"{key}_w"], tensors.get(f"{key}_v")
        if not up or not up.shape:
            continue
        if (up.dtype, up.shape) == (gate.dtype, gate.shape) and key not in tensors:
            joined[key] = concat([joined.pop(f"{key}_w"), joined.pop(f"{key}_v")])
    return joined


def _list_keys_fused_by_rank(keys: Iterable[str]) -> list[str]:
    """Return the keys in which each TP rank fuses its own share of several tensors."""
    rules = tables.layer_rules(registry.block_classes(), "te")
    modules = {key.split(".")[-2] for key, rule in rules if rule.interleave == RANKS}
    pattern = re.compile(rf".*\.({'|'.join(map(re.escape, modules))})\.(weight|bias)\d*")
    return [key for key in keys if pattern.fullmatch(key)]


def _require_whole_tensors(tensors: dict[str, Tensor], args: Args, folder: Place) -> None:
    """Refuse a checkpoint in which the order of some rows depends on a TP size that is unknown."""
    if args.get("ckpt_format") == "torch_dcp":
        raise CkptflowError(
            f"{folder} is in Megatron's torch_dcp format, which is not supported. "
            "Save it as torch_dist."
        )
    fused = _list_keys_fused_by_rank(tensors)
    if fused and args.get("tensor_model_parallel_size") != 1:
        raise CkptflowError(
            f"{folder} is an fsdp_dtensor checkpoint that may have had tensor ranks, and so does "
            f"not show the order of the rows in {join_first_few(fused, 1)}. Save it as torch_dist."
        )
