"""The flags to launch Megatron-LM with, and warnings of what no flag can say."""

import shlex
from collections.abc import Iterator
from typing import Any

from ckptflow.families import Decoder
from ckptflow.layouts.base import OUTPUT
from ckptflow.layouts.checkpoint import Attachments, Options
from ckptflow.layouts.megatron import hybrid, model_args, tables

_SPLIT = {
    "tensor_model_parallel_size": "--tensor-model-parallel-size",
    "pipeline_model_parallel_size": "--pipeline-model-parallel-size",
    "virtual_pipeline_model_parallel_size": "--num-virtual-stages-per-pipeline-rank",
    "decoder_first_pipeline_num_layers": "--decoder-first-pipeline-num-layers",
    "decoder_last_pipeline_num_layers": "--decoder-last-pipeline-num-layers",
    "expert_model_parallel_size": "--expert-model-parallel-size",
}
# What --use-checkpoint-args does not restore, in some release. Each flag is its argument's name.
_UNRESTORED = (
    "expert_tensor_parallel_size", "pipeline_model_parallel_layout", "transformer_impl",
    "norm_epsilon", "use_rope_scaling", "rope_scaling_factor",
    "rotary_seq_len_interpolation_factor", "qk_layernorm", "apply_layernorm_1p", "rope_type",
    "rotary_scaling_factor", "original_max_position_embeddings", "mscale", "mscale_all_dim",
    "yarn_original_max_position_embeddings", "yarn_beta_fast", "yarn_beta_slow",
)  # fmt: skip
_UNRESTORED_LAST = ("mtp_num_layers", "no_persist_layer_norm", "bf16", "fp16")
_UNLESS_OFF = ("bias_gelu_fusion", "bias_dropout_fusion", "yarn_correction_range_round_to_int")
# Only newer releases have a flag for this, so it is left out where they all take it anyway.
_DEFAULTS = {"original_max_position_embeddings": 4096}


def format_flag(name: str, value: Any) -> str:
    if isinstance(value, tuple):
        value = ",".join(map(str, value))
    elif isinstance(value, list):
        value = str(value).replace(" ", "")
    return name if value is True else f"{name} {shlex.quote(str(value))}"


def _model_flags(args: dict[str, Any], options: Options) -> Iterator[str]:
    """Yield the flags for the parallel sizes, and for args that a load does not restore."""
    for key, name in _SPLIT.items():
        is_size = key.endswith("parallel_size")
        # A pipeline layout string already gives the number of virtual stages.
        is_implied = bool(options.pipeline) and key.startswith("virtual")
        if args.get(key) and not (is_size and args[key] == 1) and not is_implied:
            yield format_flag(name, args[key])
    block_args = (key for mapping in model_args.list_all_mappings() for key in mapping.flags)
    for key in dict.fromkeys((*_UNRESTORED, *block_args, *_UNRESTORED_LAST)):
        value = args.get(key)
        if value is not None and value is not False and value != _DEFAULTS.get(key):
            yield format_flag("--" + key.replace("_", "-"), value)
    negated = (key for mapping in model_args.list_all_mappings() for key in mapping.negated_flags)
    for key in dict.fromkeys((*_UNLESS_OFF, *negated)):
        if args.get(key) is False:
            yield "--no-" + key.replace("_", "-")


def flags(args: dict[str, Any], options: Options, attachments: Attachments) -> list[str]:
    """Return the command-line flags with which Megatron-LM loads the output."""
    arguments = [f"--load {OUTPUT}", "--use-checkpoint-args", *_model_flags(args, options)]
    # Megatron needs sequence parallelism to train experts with TP, and turns it off at TP 1.
    may_be_split = options.tp > 1 or args["ckpt_format"] == "torch_dist"
    if args.get("num_experts") and may_be_split and options.norms != "local":
        arguments.append("--sequence-parallel")
    if args.get("moe_num_hash_layers"):  # it sizes their tables
        arguments.append(f"--vocab-size {args['vocab_size']}")
    if options.iteration:  # or else Megatron resumes: it skips that many steps and their data
        arguments += ["--finetune", "--no-load-optim", "--no-load-rng"]
    if "tokenizer_config.json" in attachments.extra_files and not options.tokenizer_model:
        arguments += ["--tokenizer-type HuggingFaceTokenizer", f"--tokenizer-model {OUTPUT}"]
    return arguments


def notes(arch: Decoder) -> list[str]:
    """Return a note on the Megatron-LM release that the flags need, if 0.16 lacks them."""
    if hybrid.is_needed(arch):
        return ["It is a HybridModel. Start it with Megatron-LM 0.21's script for those."]
    if "dsa_indexer_topk" in model_args.write_args(arch):
        return ["The --dsa-* flags need Megatron-LM 0.21."]
    if arch.rope.rope_type != "yarn":
        return []
    if "rope_type" not in model_args.write_args(arch):  # only latent attention has rope_type
        return ["The --yarn-* flags need Megatron-LM 0.19 or later."]
    if arch.rope.rope_original_context == _DEFAULTS["original_max_position_embeddings"]:
        return []
    return [
        "Megatron-LM 0.21 has --original-max-position-embeddings, and 0.19 and earlier do not. "
        "With those, leave it out and set that field of MLATransformerConfig in your script."
    ]


def warnings(arch: Decoder, options: Options, is_torch_dist: bool = False) -> list[str]:
    """Return warnings about what Megatron-LM will not build correctly from the flags alone."""
    messages = _warn_of_ignored_rope_factor(arch)
    if options.norms == "local":
        messages += _warn_of_local_layers(arch, may_be_split=is_torch_dist or options.tp > 1)
    for block in model_args.list_family_blocks(arch):
        messages += block.megatron.warnings(block, arch, options.tp, options.norms)
    if arch.num_labels:
        messages.append(
            f"Your trainer must put an unsplit linear layer of {arch.num_labels} outputs in "
            "output_layer's place. No flag does."
        )
    return messages


def _warn_of_local_layers(arch: Decoder, may_be_split: bool) -> list[str]:
    """Warn of what Megatron's local layer spec cannot run. ``may_be_split``: TP may exceed 1."""
    unsupported = list(
        dict.fromkeys(block.TITLE for block in tables.list_blocks_with_own_spec(arch))
    )
    if arch.norm_type == "zero_centred":
        unsupported.append("zero-centred norms")
    if unsupported:
        return [
            f"Megatron's local layers cannot run {' or '.join(unsupported)}. To train this "
            "model, set target.norms=te."
        ]
    if arch.num_experts and may_be_split:
        return [
            "Megatron's local layers cannot train experts at a TP above 1: that needs "
            "--sequence-parallel, which their norm refuses. For that, set target.norms=te."
        ]
    return []


def _warn_of_ignored_rope_factor(arch: Decoder) -> list[str]:
    if arch.rope.rope_type == "linear":
        keyword = f"seq_len_interpolation_factor={arch.rope.rope_factor:g}"
    elif arch.rope.rope_type == "llama3" and arch.rope.rope_factor != 8:
        keyword = f"rope_scaling_factor={arch.rope.rope_factor:g}"
    else:
        return []
    return [
        f"With Megatron-LM up to 0.18.2, make your script pass {keyword} to GPTModel: its "
        "pretrain_gpt.py accepts the flag and ignores it, which changes outputs. From 0.19 the "
        "flag is enough."
    ]
