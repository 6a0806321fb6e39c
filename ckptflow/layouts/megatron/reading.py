"""From a Megatron checkpoint's tensors and the records of its training, to its settings."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, bullets
from ckptflow.families import Clip, Decoder
from ckptflow.families.matching import list_matching_families
from ckptflow.families.registry import find_vision_family
from ckptflow.layouts.base import PaddedVocabulary, ParsedFiles
from ckptflow.layouts.checkpoint import Options, StoredTensors, UnknownSetting
from ckptflow.layouts.hf import multimodal_config
from ckptflow.layouts.measuring import measure
from ckptflow.layouts.megatron import (
    doubts,
    grid,
    measuring,
    rope_args,
    stacks,
    tables,
    trained_with,
    training_records,
)
from ckptflow.layouts.megatron.model_args import VOCAB_MULTIPLE
from ckptflow.layouts.megatron.trained_with import TrainingRecord
from ckptflow.layouts.openai_clip import openai_defaults
from ckptflow.layouts.unsupported import refuse_special_tensors
from ckptflow.model.config import get_typed, pick_settings
from ckptflow.model.mappings import Args
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.tensors.operations import concat
from ckptflow.tensors.recipes import Concat, Tensor

TRAINING_STATE = ("optimizer", "opt_param_scheduler", "rng_state", "rerun_state", "chained_")
# A whole record that lacks these is from before Megatron had them.
_OLDER_DEFAULTS = {
    "router_scale": 1.0, "expert_groups": 1, "chosen_groups": 1, "rotary_fraction": 1.0,
    "query_scalar": 0.0,
}  # fmt: skip
# With any other tokenizer Megatron never reads args.vocab_size, so it may be the base model's.
_SIZED_BY_ARGS = (None, "NullTokenizer", "TikTokenizer")
# Only ms-swift and Pai-Megatron-Patch have these. Both keep Hugging Face's vocabulary size.
_ARGS_OF_TRAINERS_THAT_DO_NOT_PAD = ("model_dir", "hf_model_type", "patch_tokenizer_type")


class FoundFiles(NamedTuple):
    """What a reader has found of a checkpoint, besides its tensors."""

    folder: Place  # the iteration's
    root: Place  # where the trainer keeps its settings
    args: Args
    is_torch_dist: bool
    is_wrapped: bool  # the GPT is the language_model of a vision-language model


def training_notes(keys: Iterable[Any]) -> list[str]:
    if any(isinstance(key, str) and key.startswith(TRAINING_STATE) for key in keys):
        return ["Optimizer and RNG state were skipped without being read."]
    return []


def parse_clip(
    stored: StoredTensors, first: dict[str, Tensor], args: Args, options: Options
) -> ParsedFiles:
    """Work out a CLIP vision encoder's settings from ``args`` and the ``first`` rank's tensors."""
    measured = measure(tables.clip_table(options.norms), Clip, first, options.tp)
    return ParsedFiles(
        architecture_class=Clip,
        stored=stored,
        measured=measured,
        settings=pick_settings(
            args, {"num_heads": "num_attention_heads", "norm_eps": "layernorm_epsilon"}
        ),
        config="args",
        defaults=openai_defaults(measured),
        options=options,
    )


def parse_decoder(
    stored: StoredTensors, stages: list[dict[str, Tensor]], options: Options, found: FoundFiles
) -> ParsedFiles:
    """Work out a GPT's settings from its tensors and from the records of its training.

    ``stages`` has each stage's tensors on its first rank.
    """
    folder, root, args = found.folder, found.root, found.args
    refuse_special_tensors(stored, str(folder))
    keys = {key for tensors in stages for key in tensors}
    if tables.EMBEDDING not in stages[0]:
        raise CkptflowError(
            f"{folder} has no {tables.EMBEDDING}, so it holds no weights of a Megatron-Core GPT."
        )
    options = replace(options, stack=stacks.detect_stack(keys, args, root, found.is_torch_dist))
    records = training_records.list_training_records(args, folder, root)
    if found.is_wrapped:
        records = list(map(trained_with.without_mrope, records))
    merged_args: Args = {}
    for record in records:
        merged_args = record.args | merged_args  # the earlier record wins
    # A model that is cut short may have only its dense layers left.
    has_experts = any(key.endswith("mlp.router.weight") for key in keys) or bool(
        merged_args.get("num_experts") and isinstance(merged_args.get("moe_layer_freq"), list)
    )
    settings = _merge_records(records, has_experts, str(folder))
    settings = measuring.rename_settings(settings, keys, options.stack)
    measured = measuring.measure_decoder(stages, options, settings)
    rows = measured.pop("vocab_size", None)  # with any padding, so not yet the vocabulary's size
    if not rows:
        raise CkptflowError(f"{folder} has a {tables.EMBEDDING} that is no matrix.")
    if not measured["mtp_layers"]:  # trainers may leave MTP out of what they save
        settings.pop("mtp_layers", None)
    if "num_labels" in measured:
        settings.pop("tied_embeddings", None)
    _require_matching_family(measured | settings, merged_args, str(folder))
    if settings.get("num_layers", measured["num_layers"]) != measured["num_layers"]:
        raise CkptflowError(
            f"{folder} holds {measured['num_layers']} layers, but its args say "
            f"{settings['num_layers']!r:.40}. A pipeline stage or virtual stage is missing."
        )
    implied = pick_settings(merged_args, {"context_length": "seq_length"})
    implied |= {"parallel_residual": False} | rope_args.implied_settings(merged_args, settings)
    assumptions_by_setting = _list_assumptions(records)
    if not assumptions_by_setting:  # a record is complete, so any arg that it lacks is newer
        implied |= _OLDER_DEFAULTS
    if "window_size" in merged_args:
        implied["sliding_window"] = None
    return ParsedFiles(
        architecture_class=Decoder,
        stored=stored,
        measured=measured,
        settings=settings,
        config=" and ".join(record.name for record in records),
        implied=implied,
        defaults=_list_defaults(keys, records),
        placeholders={"vocab_size": rows},
        assumptions_by_setting=assumptions_by_setting,
        doubtful_settings=doubts.find_doubtful_settings(records, settings),
        components=_list_components(stored, options),
        unknown_settings=[each for record in records for each in _list_unknown_settings(record)],
        multimodal_config=next(filter(None, (each.multimodal_config for each in records)), {}),
        vocabulary=_describe_vocabulary(stored, options, rows, merged_args, folder),
        options=replace(options, padded_vocab=rows),
    )


def read_pattern(found: FoundFiles, known: Settings) -> str:
    """Return the ``attention_pattern`` in the records of training, or else the ``known`` one."""
    records = training_records.list_training_records(found.args, found.folder, found.root)
    settings = known | _merge_records(records, has_experts=False, where=str(found.folder))
    return get_typed(settings, "attention_pattern", str, found.folder)


def _list_defaults(keys: set[str], records: list[TrainingRecord]) -> Settings:
    defaults: Settings = {"context_length": 4096, "tied_embeddings": tables.HEAD not in keys}
    for record in records:
        if record.model_type:
            defaults["model_type"] = record.model_type
    return defaults


def _list_unknown_settings(record: TrainingRecord) -> list[UnknownSetting]:
    unknown, config = trained_with.list_unknown_args(record), record.multimodal_config
    if vision := find_vision_family(config.get("model_type")):
        unknown += multimodal_config.list_unknown_vision_keys(config, vision, record.name)
    return unknown


def _list_components(stored: StoredTensors, options: Options) -> dict[str, list[tuple[str, str]]]:
    """Return the (rank file, key) pairs of the parts that source.skip can drop: MTP and vision.

    On a stage other than the first, MTP includes its copy of the embedding.
    """
    components: dict[str, list[tuple[str, str]]] = {"mtp": [], "vision": []}
    chunk, pp = divmod(options.mtp_stage or 0, options.pp)
    mtp_ranks = {grid.rank_file(options, tp, pp, ep) for tp, ep in grid.ranks_of_a_stage(options)}
    second_embedding = f"{grid.chunk_name(options, chunk)}/embedding."
    for rank, tensors in stored.items():
        for key in tensors:
            name = key.rpartition("/")[2]
            is_mtp_embedding = (
                bool(options.mtp_stage) and rank in mtp_ranks and key.startswith(second_embedding)
            )
            if name.startswith("mtp.") or is_mtp_embedding:
                components["mtp"].append((rank, key))
            elif stacks.VISION_KEY.match(name):
                components["vision"].append((rank, key))
    return components


def _normalize(settings: Settings) -> Settings:
    """Return the settings normalised, or unchanged if one has a wrong type.

    The wrong one is reported by name later, when the settings are resolved.
    """
    try:
        return Decoder.normalize_settings(settings)
    except (TypeError, OverflowError, MemoryError):
        return settings


def _require_matching_family(settings: Settings, merged_args: Args, where: str) -> None:
    """Raise an error, which names the unusual args, unless some family can have these settings."""
    if not list_matching_families(_normalize(settings)):
        # Name every arg that differs from Llama's, since any one may be the cause.
        unusual = (
            ", ".join(trained_with.list_args_unlike_llama(merged_args)) or "this mixture of tensors"
        )
        raise trained_with.unsupported_training_error(where, unusual)


def _merge_records(records: list[TrainingRecord], has_experts: bool, where: str) -> Settings:
    """Return the settings of all the records, or raise an error if two of them disagree."""
    settings: Settings = {}
    conflicts = []
    for record in records:
        own_settings = _normalize(trained_with.read_settings(record, has_experts, where))
        for name, value in own_settings.items():
            if settings.setdefault(name, value) != value and name != "context_length":
                conflicts.append(
                    f"{name} is {settings[name]!r:.40}, and {value!r:.40} in {record.name}"
                )
    if conflicts:
        raise CkptflowError(
            f"The records of how {where} was trained disagree. Remove the one that is wrong."
            f"{bullets(conflicts)}"
        )
    return settings


def _list_assumptions(records: list[TrainingRecord]) -> dict[str, str]:
    """Return what must be assumed if no record has both the activation and the position type.

    No tensor shows those two. The assumption's key is ``model_type``, since that setting decides
    both.
    """
    for record in records:
        activation = "activation" if record.is_model_config else "swiglu"
        if activation in record.args and "position_embedding_type" in record.args:
            return {}
    return {"model_type": "Llama's SiLU and whole RoPE"}


def _describe_vocabulary(
    stored: StoredTensors, options: Options, rows: int, merged_args: Args, folder: Place
) -> PaddedVocabulary:
    """Collect what the checkpoint says of its vocabulary's size and padding."""
    whole = (_join_tensor_ranks(stored, name, options) for name in (tables.EMBEDDING, tables.HEAD))
    matrices = [matrix for matrix in whole if matrix and matrix.shape[0] == rows]
    tp = get_typed(merged_args, "tensor_model_parallel_size", int, folder)
    if not tp:  # torch_dist has a chunk for each tensor rank
        tp = len(matrices[0].parts) if matrices and isinstance(matrices[0], Concat) else 1
    divisor = get_typed(merged_args, "make_vocab_size_divisible_by", int, folder)
    # If the divisor is not recorded, it may be any power of two up to Megatron's default.
    divisors = [divisor] if divisor else [2**n for n in range(VOCAB_MULTIPLE.bit_length())]
    multiples = [each * tp for each in divisors if each > 0 and tp > 0]
    size = get_typed(merged_args, "vocab_size", int, folder)
    tokenizer = merged_args.get("tokenizer_type")
    # Before Megatron-LM 0.18, which has null_tokenizer_eod_id, NullTokenizer added one token.
    if size and tokenizer == "NullTokenizer" and "null_tokenizer_eod_id" not in merged_args:
        size += 1
    return PaddedVocabulary(
        rows,
        matrices,
        multiples,
        recorded_size=size or None,
        is_size_reliable=tokenizer in _SIZED_BY_ARGS,
        usually_unpadded=any(merged_args.get(key) for key in _ARGS_OF_TRAINERS_THAT_DO_NOT_PAD),
    )


def _join_tensor_ranks(stored: StoredTensors, name: str, options: Options) -> Tensor | None:
    """Return a matrix joined over all TP ranks, or None if it is absent or its shards differ."""
    by_tensor_rank: dict[str, Tensor] = {}
    for rank, tensors in stored.items():
        tp_rank = "".join(re.findall(r"\d+", rank)[:1])  # the first number; "" with no rank files
        for key, tensor in tensors.items():
            if key.rpartition("/")[2] == name:  # without the chunk's prefix, such as "model0/"
                by_tensor_rank.setdefault(tp_rank, tensor)
    pieces = list(by_tensor_rank.values())
    if len(pieces) != options.tp or len({(piece.dtype, piece.shape) for piece in pieces}) != 1:
        return None
    return concat(pieces) if len(pieces[0].shape) == 2 and pieces[0].size else None
