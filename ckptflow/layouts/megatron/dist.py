"""Megatron's ``torch_dist`` format: whole tensors, stacked over layers and experts, in chunks.

Unstacked, they are exactly the tensors of a checkpoint with one rank, so the table is the same.
"""

import re
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.containers import distributed, distributed_writing, read_tree, torch_writing
from ckptflow.containers.distributed import Address
from ckptflow.containers.distributed_writing import Chunk
from ckptflow.containers.state_dict import children, strip_wrappers
from ckptflow.families import Decoder
from ckptflow.layouts.base import (
    Items,
    Package,
    ParsedFiles,
    WeightFile,
    existing,
    main_dtype,
    one_file,
)
from ckptflow.layouts.checkpoint import Description, Options
from ckptflow.layouts.hf import shards
from ckptflow.layouts.megatron import (
    arguments,
    bridge_config,
    folders,
    hybrid,
    key_variants,
    launch,
    reading,
    splits,
    stack_keys,
    stack_launch,
    stacks,
    tables,
    training_records,
)
from ckptflow.layouts.megatron.base import MegatronLayout
from ckptflow.layouts.megatron.model_args import VOCAB_MULTIPLE
from ckptflow.layouts.megatron.stacking import UNSTACKED, Stacker, unstack, unstack_by_window
from ckptflow.layouts.table import Entry, expand
from ckptflow.model.mappings import SWIFT
from ckptflow.model.rule import Rules
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json
from ckptflow.tensors.operations import concat
from ckptflow.tensors.recipes import Shape, Tensor

MARKER, COMMON, COMMON_ENTRY = "metadata.json", "common.pt", "common_state/shard_0_1"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_GATES = ("fc1.weight_w", "fc1.bias_w")
_FILE_BYTES = 2 * 10**9


class MegatronDist(MegatronLayout):
    name = "megatron_dist"
    architectures = (Decoder,)
    option_names = ("norms", "iteration", "tokenizer_model", "stack")

    def list_option_names(self, stack: str | None) -> tuple[str, ...]:
        """Return the options. A stack takes parallel sizes too, which are checked and printed."""
        return (*self.option_names, *(splits.OPTION_NAMES if stack else ()))

    def rules(self, arch: Any, options: Options) -> Rules:
        return tables.decoder_rules(arch, options, torch_dist=True)

    def entries(self, arch: Decoder, options: Options) -> Iterable[Entry]:
        def place(template: str, numbers: dict[str, int], _: int) -> list[tuple[str, str]]:
            if template.startswith("mtp."):  # its layers count from 0 again
                numbers = numbers | {"layer": numbers["layer"] - arch.num_layers}
            return [("", template.format_map(numbers))]

        return expand(self.rules(arch, options), arch, replace(options, tp=1, etp=None), place)

    def stores_ties(self, options: Options) -> bool:
        return False  # at any pipeline size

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
        saved = strip_wrappers(stacked, folder)
        is_unpaired = hybrid.has_unpaired_layers(saved, {})
        args = training_records.read_args(state)
        is_wrapped = any(key.startswith(key_variants.LANGUAGE_MODEL) for key in saved)
        found = reading.FoundFiles(folder, root, args, is_torch_dist=True, is_wrapped=is_wrapped)
        tensors = _join_gate_and_up(key_variants.as_gpt_model(saved, is_unpaired))
        tensors = unstack(unstack_by_window(tensors, lambda: reading.read_pattern(found, known)))
        matches = map(UNSTACKED.fullmatch, tensors)
        layers = {match[2] for match in matches if match and match[2]}  # their numbers, without MTP
        options = Options(norms=_detect_norms(tensors), stage_layers=(len(layers),))
        parsed = reading.parse_decoder({"": tensors}, [tensors], options, found)
        parsed.notes += reading.training_notes([*state, *index.shapes])
        return parsed

    def complete_options(self, arch: Decoder, options: Options) -> Options:
        if options.stack:
            # ms-swift takes the tracker's text for a number.
            iteration = options.iteration or (1 if options.stack == SWIFT else None)
            return replace(self.complete_split(arch, options), iteration=iteration)
        # Store the vocabulary's padding. Megatron would fill missing rows with zeros, and their
        # logits of 0 would enter its softmax.
        rows = arguments.padded_vocab(arch.vocab_size, tp=1)
        return replace(options, norms=options.norms or "te", padded_vocab=rows)

    def package(self, description: Description, options: Options, items: Items) -> Package:
        """Plan a torch_dist checkpoint: .distcp files, their index, the args and the tracker."""
        arch, dtype = description.arch, main_dtype(items)
        assert isinstance(arch, Decoder)
        args = arguments.build_args(arch, options, dtype, "torch_dist")
        folder = folders.iteration_name(options.iteration)
        weights, iteration_files = _plan_chunks(arch, options, args, items)
        iteration_files |= {
            MARKER: json_bytes(_BACKENDS),
            COMMON: torch_writing.saved(arguments.common_state(args, options)),
        }
        if bridge_config.is_needed(arch) and not options.stack:
            run_config = bridge_config.run_config_bytes(arch, args)
            iteration_files[training_records.RUN_CONFIG] = run_config
        package = Package(
            [(replace(file, name=f"{folder}/{file.name}"), entries) for file, entries in weights],
            {f"{folder}/{name}": data for name, data in iteration_files.items()},
        )
        package.small_files |= folders.tracker_file(options.iteration)
        if options.stack:
            stack_launch.complete_package(package, description, dtype, is_torch_dist=True)
        else:
            package.launch_flags = launch.flags(args, options, description.attachments)
            package.warnings = launch.warnings(arch, options, is_torch_dist=True)
            package.notes = launch.notes(arch) + _padding_notes(arch)
        is_gpt_model = not stacks.builds_hybrid_model(arch, options.stack)
        if arch.mtp_layers and arch.tied_embeddings and is_gpt_model:
            package.warnings.append(
                "In a pipeline, give MTP a stage before the last with "
                "--pipeline-model-parallel-layout. Megatron cannot load torch_dist into a stage "
                "that has both MTP and a tied head."
            )
        return package


def _plan_chunks(
    arch: Decoder, options: Options, args: dict[str, Any], items: Items
) -> tuple[list[WeightFile], dict[str, bytes]]:
    """Return the .distcp files of the weights, and the index and the file of extra states.

    torch_dist stacks a weight over layers and experts, so each of our tensors becomes one chunk of
    a larger one. Every ``_extra_state`` entry points at the same bytes, in __0_0.distcp.
    """
    stacker = Stacker(arch, args, options.stack)
    te_weight = tables.te_weight_pattern(arch, options.stack)
    rename = stack_keys.build_renamer(arch, options.stack, is_torch_dist=True)
    weights, chunks_by_file, states = [], [], []
    dtypes: dict[str, str] = {}
    items_by_file = shards.divide(items, Options(max_shard_size=_FILE_BYTES))
    for number, file_items in enumerate(items_by_file, 1):
        chunks, in_file = [], []
        for entry, item in file_items:
            key, position, stack_shape = stacker.locate(entry)
            if dtypes.setdefault(key, item.dtype) != item.dtype:
                raise CkptflowError(f"{key} stacks layers of different dtypes. Set target.dtype.")
            offsets = position + (0,) * len(item.shape)
            chunks.append(Chunk(rename(key), stack_shape + item.shape, offsets))
            in_file.append((entry, replace(item, shape=(1,) * len(position) + item.shape)))
            if not entry.rule.no_extra_state:
                states += _list_extra_states(te_weight, key, position, stack_shape)
        weights.append(one_file(f"__0_{number}.distcp", "distcp", in_file))
        chunks_by_file.append((weights[-1][0], chunks))
    if stacks.has_head_state(arch, options.stack):
        states.append("output_layer._extra_state/shard_0_1")
    extra_state = torch_writing.saved([None])
    addresses = dict.fromkeys(map(rename, states), Address("__0_0.distcp", 0, len(extra_state)))
    index = distributed_writing.index_bytes(chunks_by_file, addresses)
    return weights, {"__0_0.distcp": extra_state, distributed.INDEX: index}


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
