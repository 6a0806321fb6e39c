"""The ``args`` that we write for Megatron, and the flags to launch with."""

from collections.abc import Iterator
from typing import Any

from ckptflow.containers import pickling
from ckptflow.containers.unpickling import StandIn
from ckptflow.families import Clip, Decoder
from ckptflow.families.decoder.blocks import YARN
from ckptflow.layouts.checkpoint import Options
from ckptflow.layouts.configs import as_config
from ckptflow.layouts.megatron import block_args, rope_args
from ckptflow.layouts.megatron.trained_with import DECODER, SIZES

VOCAB_MULTIPLE = 128
# In its args, or by its tensors.
_STATED = """
vocab_size tied_embeddings norm_type post_norms learned_positions scaled_embeddings num_labels
score_bias mtp_layers rotary_fraction rope_factor rope_type=linear rope_type=llama3 rope_type=yarn
sliding_window attention_pattern out_bias attention_gate attention_sinks query_scalar q_rank kv_rank
rope_head_dim value_head_dim delta_key_heads delta_value_heads delta_key_dim delta_value_dim
delta_conv_size dense_ffn_size mlp_bias mlp_activation swiglu_limit num_experts experts_per_token
normalize_router router_score router_scale expert_groups chosen_groups shared_ffn_size shared_gate
dense_layers mlp_pattern
"""
STATES = frozenset({*DECODER, *YARN, *_STATED.split()})
# Megatron-Bridge reads these with no default. --use-checkpoint-args passes over a None.
_FOR_BRIDGE = {
    "bias_swiglu_fusion": True,
    "fp16_lm_cross_entropy": False,
    "heterogeneous_layers_config_path": None,
    "init_method_xavier_uniform": False,
    "init_model_with_meta_device": False,
    "moe_grouped_gemm": None,
    "mtp_num_layers": None,
    "multi_latent_attention": False,
    "no_persist_layer_norm": False,
    "overlap_p2p_comm": False,
    "qk_l2_norm": False,
    "spec": None,
    "use_legacy_models": False,
}


def padded_vocab(size: int, tp: int) -> int:
    multiple = VOCAB_MULTIPLE * tp
    return -(-size // multiple) * multiple


def unsupported_values(arch: Decoder | Clip) -> Iterator[str]:
    if isinstance(arch, Clip):
        return
    if not float(arch.rope_theta).is_integer():
        yield f"the fractional rope_theta={arch.rope_theta}"
    if arch.rope_type == "linear" and not float(arch.rope_factor).is_integer():
        yield f"the fractional RoPE factor {arch.rope_factor}"
    if arch.rope_type == "llama3" and arch.rope_original_context != 8192:
        yield f"other bands than Llama 3's (rope_original_context={arch.rope_original_context})"
    if arch.kv_rank and (arch.rope_type in ("linear", "llama3") or not arch.yarn_truncate):
        yield f"this {arch.rope_type} RoPE scaling with latent attention"
    if arch.rope_type == "yarn" and arch.rotary_fraction != 1:
        yield "YaRN on a part of each head (partial_rotary_factor)"
    if arch.out_bias != arch.mlp_bias or (arch.mlp_bias and not arch.qkv_bias):
        yield "biases on only one of attention and the MLP (attention_bias, mlp_bias)"
    if arch.mtp_layers and arch.blocks(arch.num_layers)[1:] != arch.blocks(arch.num_layers - 1):
        yield "an MTP layer unlike the last layer (source.skip=[mtp] leaves it out)"
    yield from _router_obstacles(arch)


def _router_obstacles(arch: Decoder) -> Iterator[str]:
    chosen = arch.experts_per_token
    if chosen == 1 and arch.normalize_router:
        yield "one expert per token with normalised routing"
    if arch.has_sigmoid_router and chosen > 1 and not arch.normalize_router:
        yield "a sigmoid router that is not normalised (norm_topk_prob=false)"
    if arch.expert_groups > 1 and chosen // arch.chosen_groups != arch.experts_ranking_a_group:
        yield (
            f"grouped routing that ranks a group by its best {arch.experts_ranking_a_group} "
            f"(n_group={arch.expert_groups}, topk_group={arch.chosen_groups})"
        )


def _decoder_args(arch: Decoder) -> dict[str, Any]:
    args = as_config(arch, DECODER) | _FOR_BRIDGE
    args |= {
        "vocab_size": arch.vocab_size,
        "seq_length": arch.context_length,
        "group_query_attention": arch.num_kv_heads != arch.num_heads,
        "untie_embeddings_and_output_weights": not arch.tied_embeddings,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "make_vocab_size_divisible_by": VOCAB_MULTIPLE,
    }
    return args | rope_args.written(arch) | block_args.written(arch)


def written_args(arch: Decoder | Clip, options: Options, dtype: str, form: str) -> dict[str, Any]:
    args = _decoder_args(arch) if isinstance(arch, Decoder) else as_config(arch, SIZES)
    if args.get("num_experts") and form == "torch":
        args["moe_grouped_gemm"] = False  # it has other names, and would load no expert
    if args.get("num_experts") and args["add_bias_linear"]:
        args["expert_tensor_parallel_size"] = 1  # at whatever TP a torch_dist is loaded
        args["bias_dropout_fusion"] = False  # grouped GEMM refuses it for experts with biases
    if options.norms == "local":
        args["no_persist_layer_norm"] = True  # torch's own norm refuses to start without it
    optional = {
        # Without it Megatron pads the tokenizer's size, and drops any rows past that.
        "padded_vocab_size": padded_vocab(arch.vocab_size, options.tp),
        "virtual_pipeline_model_parallel_size": options.vpp if options.vpp > 1 else None,
        "expert_tensor_parallel_size": options.etp,
        "pipeline_model_parallel_layout": options.pipeline,
        "decoder_first_pipeline_num_layers": options.first_stage_layers,
        "decoder_last_pipeline_num_layers": options.last_stage_layers,
    }
    args |= {key: value for key, value in optional.items() if value}
    return args | {
        "norm_epsilon": arch.norm_eps,  # its name in older releases
        "tensor_model_parallel_size": options.tp,
        "pipeline_model_parallel_size": options.pp,
        "expert_model_parallel_size": options.ep,
        "transformer_impl": "local" if options.norms == "local" else "transformer_engine",
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
        "params_dtype": StandIn(f"torch.{dtype}"),
        "ckpt_format": form,
        "no_save_optim": True,
        "no_save_rng": True,
        # Any value here would override the user's flags under --use-checkpoint-args.
        "tokenizer_type": "HuggingFaceTokenizer" if options.tokenizer_model else None,
        "tokenizer_model": options.tokenizer_model,
    }


def common_state(args: dict[str, Any], options: Options) -> dict[str, Any]:
    namespace = pickling.instance("argparse.Namespace", args)
    return {"args": namespace, "checkpoint_version": 3.0, "iteration": options.iteration or 0}
