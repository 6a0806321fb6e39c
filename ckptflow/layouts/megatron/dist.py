"""Megatron's ``torch_dist`` format: whole tensors, stacked over layers and experts, in chunks.

Unstacked, they are exactly the tensors of a checkpoint with one rank, so the table is the same.
"""

import re
from typing import Any

from msgspec.structs import replace

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers import distributed, read_tree, torch_file
from ckptflow.containers.distributed import Address, Chunk
from ckptflow.containers.state_dict import children, unwrapped
from ckptflow.families import Decoder
from ckptflow.families.base import Facts
from ckptflow.layouts.base import Items, Package, ParsedFiles, existing, main_dtype, one_file
from ckptflow.layouts.checkpoint import Description, Options
from ckptflow.layouts.hf import shards
from ckptflow.layouts.megatron import arguments, folders, reading, stacks, tables
from ckptflow.layouts.megatron.base import MegatronLayout
from ckptflow.layouts.table import Rule, Table
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json
from ckptflow.tensors.recipes import Tensor, concat, select

MARKER, COMMON, COMMON_ENTRY = "metadata.json", "common.pt", "common_state/shard_0_1"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_UNSTACKED = re.compile(r"decoder\.layers\.(\d+)\.(?:mlp\.experts\.local_experts\.(\d+)\.)?(.*)")
_STACKED = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(mlp\.experts\.experts\.(?:(\d+)\.)?)?(.*)")
_FILE_BYTES = 2 * 10**9


class MegatronDist(MegatronLayout):
    name = "megatron_dist"
    families = (Decoder,)
    settings = ("norms", "iteration", "tokenizer_model")

    def table(self, arch: Any, options: Options) -> Table:
        rules = tables.table_of(arch, "te")
        if options.norms == "local" and arch.num_experts:
            # Dense models use one set of names. Here the local spec takes the dense name, and
            # Transformer Engine the local one.
            del (
                rules[tables.LAYER + tables.TE_MLP_NORM],
                rules[tables.LAYER + tables.LOCAL_MLP_NORM],
            )
            rules[tables.LAYER + tables.TE_MLP_NORM] = Rule("mlp_norm")
        return rules

    def find(self, folder: Place) -> list[Place]:
        folder = folders.iteration_folder(folder)
        backend = (
            read_json(folder / MARKER).get("sharded_backend") if existing(folder, MARKER) else None
        )
        if backend not in (None, "torch_dist"):
            raise CkptflowError(
                f"{folder} has the backend {backend!r}; only torch_dist is supported."
            )
        if backend is None:
            return []
        if existing(folder, "adapter_metadata.json"):  # NeMo's mark
            raise CkptflowError(
                f"{folder} is a LoRA adapter, which is not supported. "
                "Merge it into its model first."
            )
        return [
            folder / distributed.INDEX,
            *existing(folder, COMMON),
            *sorted(folder.glob("*.distcp")),
        ]

    def markers(self, files: list[Place]) -> list[Place]:
        return [files[0].parent / MARKER]

    def common_state(self, files: list[Place]) -> tuple[dict[Any, Any], Place]:
        return _common_state(files[0].parent, None), files[0].parent

    def read(self, files: list[Place], root: Place, known: Facts) -> ParsedFiles:
        folder = files[0].parent
        index = distributed.Index(folder)
        state = _common_state(folder, index)
        stacked = index.tensors(
            lambda k: not k.startswith(reading.TRAINING_STATE) and "_extra_state" not in k
        )
        tensors = _unstacked(_with_whole_fc1(unwrapped(stacked, folder)))
        layers = {match[1] for match in map(_UNSTACKED.fullmatch, tensors) if match}
        local = "decoder.layers.0.mlp.router.weight" in tensors and any(
            key.endswith(tables.TE_MLP_NORM) for key in tensors
        )
        options = Options(norms="local" if local else "te", stage_layers=(len(layers),))
        args = stacks.read_args(state)
        found = reading.parse_decoder({"": tensors}, tensors, args, options, folder, root)
        found.notes += reading.training_notes([*state, *index.shapes])
        return found

    def complete_options(self, arch: Decoder, options: Options) -> Options:
        return replace(options, norms=options.norms or "te")

    def package(self, description: Description, options: Options, items: Items) -> Package:
        arch = description.arch
        assert isinstance(arch, Decoder)
        args = arguments.written_args(arch, options, main_dtype(items), "torch_dist")
        extra_state = torch_file.saved([None])
        folder = folders.iteration_name(options.iteration)
        weights, indexed, values = [], [], {}
        dtypes: dict[str, str] = {}
        for number, group in enumerate(
            shards.divide(items, Options(max_shard_size=_FILE_BYTES)), 1
        ):
            chunks, held = [], []
            for entry, item in group:
                key, corner, counts = _stacked(entry.key, arch)
                if dtypes.setdefault(key, item.dtype) != item.dtype:
                    raise CkptflowError(f"{key} stacks layers of unlike dtypes. Set target.dtype.")
                chunks.append(Chunk(key, counts + item.shape, corner + (0,) * len(item.shape)))
                held.append((entry, replace(item, shape=(1,) * len(corner) + item.shape)))
                for state in _extra_states(key, corner, counts):
                    values[state] = Address("__0_0.distcp", 0, len(extra_state))
            file, entries = one_file(f"__0_{number}.distcp", "distcp", held)
            indexed.append((file, chunks))
            weights.append((replace(file, name=f"{folder}/{file.name}"), entries))
        inner = {
            MARKER: json_bytes(_BACKENDS),
            COMMON: torch_file.saved(arguments.common_state(args, options)),
            "__0_0.distcp": extra_state,
            distributed.INDEX: distributed.index_bytes(indexed, values),
        }
        small_files = {f"{folder}/{name}": data for name, data in inner.items()}
        small_files |= folders.tracker_file(options.iteration)
        flags = arguments.launch_flags(args, options, description.attachments)
        return Package(weights, small_files, arguments.launch_warnings(arch), launch_flags=flags)


def _common_state(folder: Place, index: distributed.Index | None) -> dict[Any, Any]:
    """A file of its own before Megatron 0.19, and an entry of the index since."""
    if existing(folder, COMMON):
        return children(read_tree(folder / COMMON)) or {}
    index = index or distributed.Index(folder)
    common = index.value(COMMON_ENTRY) if COMMON_ENTRY in index else None
    return children(common[0] if isinstance(common, list) and common else common) or {}


def _extra_states(key: str, corner: tuple[int, ...], counts: tuple[int, ...]) -> list[str]:
    """A missing entry stops a load and a spare one is never read, so these are for any release."""
    states = [tables.extra_state_key(key)]
    if key.endswith("linear_qkv.weight"):  # asked for up to Megatron 0.14
        states.append(key.replace("linear_qkv.weight", "core_attention._extra_state"))
    shard = "_".join(".".join(map(str, numbers)) for numbers in (corner or [0], counts or [1]))
    return [f"{state}/shard_{shard}" for state in states if state]


def _stacked(key: str, arch: Decoder) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """The key that stacks this one, the place in the stack, and the stack's sizes."""
    match = _UNSTACKED.fullmatch(key)
    if not match:
        return key, (), ()
    if match[2] is None:
        return f"decoder.layers.{match[3]}", (int(match[1]),), (arch.num_layers,)
    corner, counts = (int(match[1]), int(match[2])), (arch.num_layers, arch.num_experts)
    return f"decoder.layers.mlp.experts.experts.{match[3]}", corner, counts


def _with_whole_fc1(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With ``singleton_local_shards``, gate and up are saved apart, as weight_w and weight_v."""
    joined = dict(tensors)
    for key in (key.removesuffix("_w") for key in tensors if key.endswith("fc1.weight_w")):
        gate, up = tensors[f"{key}_w"], tensors.get(f"{key}_v")
        if (
            up
            and up.shape
            and key not in tensors
            and (up.dtype, up.shape) == (gate.dtype, gate.shape)
        ):
            joined[key] = concat([joined.pop(f"{key}_w"), joined.pop(f"{key}_v")], 0)
    return joined


def _unstacked(stacked: dict[str, Tensor]) -> dict[str, Tensor]:
    """A key that keeps its layer's or expert's number is not stacked over those."""
    tensors: dict[str, Tensor] = {}

    def unstack(tensor: Tensor, number: str | None) -> list[tuple[int, Tensor]]:
        if number:
            return [(int(number), tensor)]
        if not tensor.shape:
            raise CkptflowError(f"{key} is a single number, where layers should be stacked.")
        limits.enforce("The length of a stack", tensor.shape[0], limits.REPEATS)
        limits.enforce("The number of tensors", len(tensors), limits.TENSORS)
        return [(index, select(tensor, index)) for index in range(tensor.shape[0])]

    for key, tensor in stacked.items():
        match = _STACKED.fullmatch(key)
        if not match:
            tensors[key] = tensor
            continue
        for layer, held in unstack(tensor, match[1]):
            prefix = tables.LAYER.format(layer=layer)
            if not match[2]:
                tensors[prefix + match[4]] = held
                continue
            for expert, weight in unstack(held, match[3]):
                tensors[prefix + tables.EXPERT.format(expert=expert) + match[4]] = weight
    return tensors
