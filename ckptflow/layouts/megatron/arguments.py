"""The ``args`` of an output: the model's, with its split and its format."""

from typing import Any

from ckptflow.containers import pickling
from ckptflow.containers.unpickling import StandIn
from ckptflow.families import Clip, Decoder
from ckptflow.layouts.checkpoint import Options
from ckptflow.layouts.megatron import hybrid, model_args
from ckptflow.layouts.megatron.model_args import SIZE_ARGS, VOCAB_MULTIPLE
from ckptflow.layouts.megatron.stacks import STACK_ARG
from ckptflow.model.config import as_config
from ckptflow.model.mappings import Args


def padded_vocab(size: int, tp: int) -> int:
    """Round a vocabulary size up to a multiple of 128 x TP, as Megatron does."""
    multiple = VOCAB_MULTIPLE * tp
    return (size + multiple - 1) // multiple * multiple


def build_args(arch: Decoder | Clip, options: Options, dtype: str, ckpt_format: str) -> Args:
    """Return all of an output's args. ``ckpt_format`` is "torch" or "torch_dist"."""
    if isinstance(arch, Decoder):
        args = model_args.write_args(arch)
    else:
        args = as_config(arch.settings, SIZE_ARGS)
    is_hybrid = isinstance(arch, Decoder) and hybrid.is_needed(arch)
    if args.get("num_experts") and ckpt_format == "torch":
        # Grouped GEMM has other keys. The stacks use it, and so does a HybridModel whatever its
        # args say. Megatron-LM's GPTModel is told not to.
        args["moe_grouped_gemm"] = bool(options.stack) or is_hybrid
    if isinstance(arch, Decoder) and (section := arch.settings.get("mrope_section")):
        args |= {"position_embedding_type": "mrope", "mrope_section": list(section)}
    if args.get("num_experts") and args["add_bias_linear"]:
        args["expert_tensor_parallel_size"] = 1  # at whatever TP a torch_dist is loaded
        args["bias_dropout_fusion"] = False  # grouped GEMM refuses it for experts with biases
    if options.norms == "local":
        args["no_persist_layer_norm"] = True  # torch's own norm refuses to start without it
    optional = {
        # Without it Megatron pads the tokenizer's size, and drops any rows past that.
        "padded_vocab_size": options.padded_vocab,
        "virtual_pipeline_model_parallel_size": options.vpp if options.vpp > 1 else None,
        "expert_tensor_parallel_size": options.etp,
        "pipeline_model_parallel_layout": options.pipeline,
        "decoder_first_pipeline_num_layers": options.first_stage_layers,
        "decoder_last_pipeline_num_layers": options.last_stage_layers,
        STACK_ARG: options.stack,
    }
    if isinstance(arch, Decoder) and is_hybrid:
        # Its pattern gives the stages, and Megatron then refuses any other argument for them.
        optional = {key: value for key, value in optional.items() if "pipeline" not in key}
        optional |= hybrid.write_args(arch, options.stage_layers)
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
        "ckpt_format": ckpt_format,
        "no_save_optim": True,
        "no_save_rng": True,
        # Any value here would override the user's flags under --use-checkpoint-args.
        "tokenizer_type": "HuggingFaceTokenizer" if options.tokenizer_model else None,
        "tokenizer_model": options.tokenizer_model,
    }


def common_state(args: dict[str, Any], options: Options) -> dict[str, Any]:
    """Return what Megatron saves beside the weights: args, checkpoint version and iteration."""
    namespace = pickling.instance("argparse.Namespace", args)
    return {"args": namespace, "checkpoint_version": 3.0, "iteration": options.iteration or 0}
