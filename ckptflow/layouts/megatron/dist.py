"""Megatron's ``torch_dist`` format: whole tensors, stacked over layers and experts, in chunks.

Unstacked, they are exactly the tensors of a checkpoint with one rank, so the table is the same.
"""

import re
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers import distributed, distributed_writing, read_tree, torch_file
from ckptflow.containers.distributed import Address
from ckptflow.containers.distributed_writing import Chunk
from ckptflow.containers.state_dict import children, strip_wrappers
from ckptflow.families import Decoder
from ckptflow.layouts.base import Items, Package, ParsedFiles, existing, main_dtype, one_file
from ckptflow.layouts.checkpoint import Description, Options
from ckptflow.layouts.hf import shards
from ckptflow.layouts.megatron import (
    arguments,
    bridge_config,
    folders,
    key_variants,
    launch,
    reading,
    stacks,
    tables,
)
from ckptflow.layouts.megatron.base import MegatronLayout
from ckptflow.layouts.megatron.model_args import VOCAB_MULTIPLE
from ckptflow.layouts.table import Entry, expand
from ckptflow.model.rule import TEXT, Rules
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json
from ckptflow.tensors.operations import concat, select
from ckptflow.tensors.recipes import Shape, Tensor

MARKER, COMMON, COMMON_ENTRY = "metadata.json", "common.pt", "common_state/shard_0_1"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_MTP_LAYER = r"mtp\.layers\.\d+\.transformer_layer\."
_UNSTACKED = re.compile(
    rf"(decoder\.layers\.(\d+)\.|{_MTP_LAYER})(?:mlp\.experts\.local_experts\.(\d+)\.)?(.*)"
)
_STACKED = re.compile(
    rf"(decoder\.layers\.(?:\d+\.)?|{_MTP_LAYER})(mlp\.experts\.experts\.(?:(\d+)\.)?)?(.*)"
)
_ALL_LAYERS = "decoder.layers."
_GATES = ("fc1.weight_w", "fc1.bias_w")
_FILE_BYTES = 2 * 10**9


class MegatronDist(MegatronLayout):
    name = "megatron_dist"
    architectures = (Decoder,)
    option_names = ("norms", "iteration", "tokenizer_model")

    def rules(self, arch: Any, options: Options) -> Rules:
        return tables.decoder_rules(arch, options.norms, torch_dist=True, mtp_name=None)

    def entries(self, arch: Decoder, options: Options) -> Iterable[Entry]:
        def place(template: str, numbers: dict[str, int], _: int) -> list[tuple[str, str]]:
            if numbers.get("layer", 0) >= arch.num_layers:  # MTP's layers count from 0 again
                numbers = numbers | {"layer": numbers["layer"] - arch.num_layers}
            return [("", template.format_map(numbers))]

        return expand(self.rules(arch, options), arch, options, place)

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
        return _read_common_state(files[0].parent, None), files[0].parent

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        folder = files[0].parent
        index = distributed.Index(folder)
        state = _read_common_state(folder, index)
        stacked = index.tensors(
            lambda key: not key.startswith(reading.TRAINING_STATE) and "_extra_state" not in key
        )
        renamed = key_variants.as_gpt_model(strip_wrappers(stacked, folder))
        tensors = _unstack(_join_gate_and_up(renamed))
        matches = map(_UNSTACKED.fullmatch, tensors)
        layers = {match[2] for match in matches if match and match[2]}  # their numbers, without MTP
        options = Options(norms=_detect_norms(tensors), stage_layers=(len(layers),))
        args = stacks.read_args(state)
        parsed = reading.parse_decoder({"": tensors}, [tensors], args, options, folder, root)
        parsed.notes += reading.training_notes([*state, *index.shapes])
        return parsed

    def complete_options(self, arch: Decoder, options: Options) -> Options:
        # Store the vocabulary's padding. Megatron would fill missing rows with zeros, and their
        # logits of 0 would enter its softmax.
        rows = arguments.padded_vocab(arch.vocab_size, tp=1)
        return replace(options, norms=options.norms or "te", padded_vocab=rows)

    def package(self, description: Description, options: Options, items: Items) -> Package:
        """Plan a torch_dist checkpoint: .distcp files, their index, the args and the tracker.

        torch_dist stacks a weight over layers and experts, so each of our tensors becomes one chunk
        of a larger one. Every ``_extra_state`` entry points at the same bytes, in __0_0.distcp.
        """
        arch = description.arch
        assert isinstance(arch, Decoder)
        args = arguments.build_args(arch, options, main_dtype(items), "torch_dist")
        extra_state = torch_file.saved([None])
        folder = folders.iteration_name(options.iteration)
        weights, chunks_by_file, extra_state_addresses = [], [], {}
        dtypes: dict[str, str] = {}
        stacks_layers, te_weight = _stacks_layers(arch, args), tables.te_weight_pattern()
        items_by_file = shards.divide(items, Options(max_shard_size=_FILE_BYTES))
        for number, file_items in enumerate(items_by_file, 1):
            chunks, in_file = [], []
            for entry, item in file_items:
                key, position, stack_shape = _locate_in_stack(entry.key, arch, stacks_layers)
                if dtypes.setdefault(key, item.dtype) != item.dtype:
                    raise CkptflowError(
                        f"{key} stacks layers of different dtypes. Set target.dtype."
                    )
                chunks.append(
                    Chunk(key, stack_shape + item.shape, position + (0,) * len(item.shape))
                )
                in_file.append((entry, replace(item, shape=(1,) * len(position) + item.shape)))
                for state in _list_extra_states(te_weight, key, position, stack_shape):
                    extra_state_addresses[state] = Address("__0_0.distcp", 0, len(extra_state))
            file, entries = one_file(f"__0_{number}.distcp", "distcp", in_file)
            chunks_by_file.append((file, chunks))
            weights.append((replace(file, name=f"{folder}/{file.name}"), entries))
        iteration_files = {
            MARKER: json_bytes(_BACKENDS),
            COMMON: torch_file.saved(arguments.common_state(args, options)),
            "__0_0.distcp": extra_state,
            distributed.INDEX: distributed_writing.index_bytes(
                chunks_by_file, extra_state_addresses
            ),
        }
        if bridge_config.is_needed(arch):
            iteration_files[stacks.RUN_CONFIG] = bridge_config.run_config_bytes(arch, args)
        small_files = {f"{folder}/{name}": data for name, data in iteration_files.items()}
        small_files |= folders.tracker_file(options.iteration)
        flags = launch.flags(args, options, description.attachments)
        warnings = launch.warnings(arch, options, is_torch_dist=True)
        if arch.mtp_layers and arch.tied_embeddings:
            warnings.append(
                "In a pipeline, give MTP a stage before the last with "
                "--pipeline-model-parallel-layout. Megatron cannot load torch_dist into a stage "
                "that has both MTP and a tied head."
            )
        notes = launch.notes(arch) + _padding_notes(arch)
        return Package(weights, small_files, warnings, notes, flags)


def _stacks_layers(arch: Decoder, args: dict[str, Any]) -> bool:
    """Return whether Megatron stacks each weight over all layers.

    It does not if the layers differ, or if an argument lists their kinds.
    """
    if any(block.megatron.layer_mask_arg in args for block in arch.family.blocks):
        return False
    layers = arch.components[TEXT].layers
    shapes_by_layer = [[block.shapes for block in layer] for layer in layers]
    return all(shapes == shapes_by_layer[0] for shapes in shapes_by_layer)


def _padding_notes(arch: Decoder) -> list[str]:
    """Return a note on the TP sizes at which a loader would add rows of zeros to the embedding."""
    rows = arguments.padded_vocab(arch.vocab_size, tp=1)
    heads = arch.settings["num_heads"]
    valid_tps = [tp for tp in range(2, heads + 1) if heads % tp == 0]
    padded_further = [tp for tp in valid_tps if arguments.padded_vocab(arch.vocab_size, tp) > rows]
    if not padded_further:
        return []
    return [
        f"The embedding is stored with {rows:,} rows, and with the printed flags Megatron-LM adds "
        f"none at any TP that divides that. A loader that pads to {VOCAB_MULTIPLE} x TP "
        f"adds rows of zeros at TP {', '.join(map(str, padded_further))}, which can raise the loss."
    ]


def _read_common_state(folder: Place, index: distributed.Index | None) -> dict[Any, Any]:
    """Read the args and iteration: a file before Megatron 0.19, and an entry of the index since."""
    if existing(folder, COMMON):
        return children(read_tree(folder / COMMON)) or {}
    index = index or distributed.Index(folder)
    common = index.value(COMMON_ENTRY) if COMMON_ENTRY in index else None
    return children(common[0] if isinstance(common, list) and common else common) or {}


def _list_extra_states(
    te_weight: re.Pattern[str], key: str, position: Shape, stack_shape: Shape
) -> list[str]:
    """Return the keys of the Transformer Engine ``_extra_state`` entries that go with a weight.

    ``position`` is the weight's layer and expert index, and ``stack_shape`` the number of each. A
    missing entry stops a load and a spare one is never read, so this lists all that any release
    asks for.
    """
    match = te_weight.fullmatch(key)
    states = [f"{match[1]}_extra_state"] if match else []
    module, _, name = key.rpartition("linear_")
    # Megatron asks for core attention's entry up to 0.14, and later if there are attention sinks.
    if name in ("qkv.weight", "kv_up_proj.weight"):
        states.append(f"{module}core_attention._extra_state")
    index = ".".join(map(str, position or [0]))
    total = ".".join(map(str, stack_shape or [1]))
    return [f"{state}/shard_{index}_{total}" for state in states]


def _detect_norms(tensors: dict[str, Tensor]) -> Any:
    """Return which layer spec saved the norms: ``te`` (Transformer Engine) or ``local``.

    In torch_dist the local spec saves norms under Transformer Engine's fused names. It does so even
    before a router, where Transformer Engine has no fused norm, so such a key means ``local``.
    """
    moe_layers = (
        key.removesuffix("mlp.router.weight") for key in tensors if "router.weight" in key
    )
    renamed_by_local_spec = any(
        layer + tables.TE_NORMS["pre_mlp_layernorm"] in tensors for layer in moe_layers
    )
    return "local" if renamed_by_local_spec else tables.detect_norms(tensors)


def _locate_in_stack(key: str, arch: Decoder, stacks_layers: bool) -> tuple[str, Shape, Shape]:
    """Map a rank file's key to torch_dist, which stacks weights over layers and experts.

    Return the stacked tensor's key, this weight's index on its leading axes, and their sizes.
    """
    match = _UNSTACKED.fullmatch(key)
    if not match:
        return key, (), ()
    prefix, layer, expert, name = match.groups()
    position, stack_shape = [], []
    if layer and stacks_layers:
        prefix, position, stack_shape = _ALL_LAYERS, [int(layer)], [arch.num_layers]
    if expert:
        prefix += "mlp.experts.experts."
        position, stack_shape = [*position, int(expert)], [*stack_shape, arch.num_experts]
    return prefix + name, tuple(position), tuple(stack_shape)


def _join_gate_and_up(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Join the ``weight_w`` and ``weight_v`` that ``singleton_local_shards`` saves apart."""
    joined = dict(tensors)
    fused_keys = [key.removesuffix("_w") for key in tensors if key.endswith(_GATES)]
    for key in fused_keys:
        gate, up = tensors[f"{key}_w"], tensors.get(f"{key}_v")
        if not up or not up.shape:
            continue
        if (up.dtype, up.shape) == (gate.dtype, gate.shape) and key not in tensors:
            joined[key] = concat([joined.pop(f"{key}_w"), joined.pop(f"{key}_v")], 0)
    return joined


def _unstack(stacked: dict[str, Tensor]) -> dict[str, Tensor]:
    """Split tensors that are stacked over layers or experts, and give each its key in a rank file.

    A key that has its layer's or expert's number is not stacked over those.
    """
    tensors: dict[str, Tensor] = {}

    def unstack(tensor: Tensor, number: str | None) -> list[tuple[int, Tensor]]:
        """Return each index and slice of the first axis, unless the key gave a ``number``."""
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
        layer_prefix, expert_prefix, expert_number, name = match.groups()
        layers = {layer_prefix: tensor}
        if layer_prefix == _ALL_LAYERS:
            layers = {tables.LAYER.format(layer=n): part for n, part in unstack(tensor, None)}
        for prefix, part in layers.items():
            if not expert_prefix:
                tensors[prefix + name] = part
                continue
            for expert, weight in unstack(part, expert_number):
                tensors[prefix + tables.EXPERT.format(expert=expert) + name] = weight
    return tensors
