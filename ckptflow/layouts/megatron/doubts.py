"""Settings that a run's ``args`` record, and that Megatron-LM may not have computed."""

from ckptflow.layouts.megatron.trained_with import TrainingRecord
from ckptflow.model.mappings import Args
from ckptflow.model.settings import Settings

# A converter's args, ckptflow's among them, leave all of these out or off.
_SIGNS_OF_TRAINING = ("consumed_train_samples", "train_iters", "train_samples", "lr")
# The parser has had it since 0.19, the release whose pretrain_gpt.py first applies RoPE factors.
_SINCE_0_19 = "yarn_beta_fast"
_SWIFT_ARGS = ("model_dir", "hf_model_type")
_LLAMA3_DEFAULT_FACTOR = 8


def find_doubtful_settings(records: list[TrainingRecord], settings: Settings) -> dict[str, str]:
    """Return a warning for each setting that is in the args but that training may have ignored."""
    args = next((record.args for record in records if not record.is_model_config), {})
    if not any(args.get(key) for key in _SIGNS_OF_TRAINING):
        return {}
    # The RoPE factor was applied if Megatron is 0.19 or later, if the model was built from a saved
    # model config, or if the trainer is ms-swift, which builds RoPE itself.
    applies_factors = (
        _SINCE_0_19 in args
        or any(record.is_model_config for record in records)
        or any(args.get(key) for key in _SWIFT_ARGS)
    )
    return _doubt_clamp(args) | ({} if applies_factors else _doubt_rope_factor(settings))


def _doubt_rope_factor(settings: Settings) -> dict[str, str]:
    """Warn of a RoPE factor that pretrain_gpt.py ignored before Megatron-LM 0.19."""
    kind, factor = settings.get("rope_type"), settings.get("rope_factor")
    if kind == "linear":
        name, value, effect = "rope_type", "default", "ignores it"
    elif kind == "llama3" and factor != _LLAMA3_DEFAULT_FACTOR:
        name, value, effect = "rope_factor", "8", "uses 8 in its place"
    else:
        return {}
    return {
        name: f"The run's args give a {kind} RoPE factor of {factor!s:.20}, which the output "
        f"keeps. They are from before Megatron-LM 0.19, whose pretrain_gpt.py up to 0.18.2 "
        f"{effect}. Unless your script passed the factor to GPTModel, set "
        f"source.override.{name}={value}."
    }


def _doubt_clamp(args: Args) -> dict[str, str]:
    """Warn if gpt-oss was trained with the fused activation, which clamps before the bias."""
    fused = ("quick_geglu", "activation_func_clamp_value", "add_bias_linear", "bias_gelu_fusion")
    if not all(args.get(key) for key in fused) or args.get("moe_grouped_gemm"):
        return {}
    return {
        "swiglu_limit": "The run had bias_gelu_fusion without grouped GEMM, so Megatron clamped "
        "each expert's activation before adding its bias. gpt-oss clamps after, and its outputs "
        "differ wherever the limit is reached. Train with --no-bias-gelu-fusion."
    }
