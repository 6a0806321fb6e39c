"""A decoder's settings as Megatron's arguments: the model-wide ones here, and each block's own."""

from collections.abc import Iterator
from typing import Any

from ckptflow.families import Decoder, registry
from ckptflow.families.decoder import MTP
from ckptflow.layouts.megatron import hybrid, rope_args
from ckptflow.model.block import Block
from ckptflow.model.config import as_config, pick_settings
from ckptflow.model.mappings import Args, MegatronMapping, pick_optional_args, refuse_args
from ckptflow.model.rope import YARN
from ckptflow.model.rule import TEXT
from ckptflow.model.settings import Settings

SIZE_ARGS = {
    "num_layers": "num_layers",
    "hidden_size": "hidden_size",
    "ffn_size": "ffn_hidden_size",
    "num_heads": "num_attention_heads",
    "norm_eps": "layernorm_epsilon",
}
# Megatron has these for every GPT, whatever its blocks.
_BASIC_ARGS = SIZE_ARGS | {
    "head_dim": "kv_channels",
    "num_kv_heads": "num_query_groups",
    "rope_theta": "rotary_base",
    "context_length": "max_position_embeddings",
    "qkv_bias": "add_qkv_bias",
    "qk_norm": "qk_layernorm",
}
_OTHER_SETTINGS = (
    "tied_embeddings", "norm_type", "mtp_layers", "rotary_fraction", "rope_factor",
    "rope_type=linear", "rope_type=llama3", "rope_type=yarn", *YARN,
)  # fmt: skip
_ZERO_CENTRED = ("apply_layernorm_1p", "layernorm_zero_centered_gamma")
# The model-wide arguments that tell families apart, with their values in a Llama.
_LLAMA_VALUES = {
    "normalization": "RMSNorm", "position_embedding_type": "rope", "rotary_percent": 1,
    "partial_rotary_factor": 1,
    **dict.fromkeys((
        *_ZERO_CENTRED, "add_bias_linear", "add_qkv_bias", "qk_layernorm", "mtp_num_layers",
        "use_rope_scaling", "rotary_seq_len_interpolation_factor",
    )),
}  # fmt: skip
# Megatron-Bridge reads these with no default. --use-checkpoint-args skips a None.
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
VOCAB_MULTIPLE = 128


def list_all_mappings() -> list[MegatronMapping[Any]]:
    return [block.megatron for block in registry.block_classes()]


def list_family_blocks(arch: Decoder) -> Iterator[Block]:
    """Yield one of each block that the model's family has, with the model's own settings."""
    for block_class in registry.block_classes([arch.family]):
        if block_class in arch.family.all_blocks:
            yield block_class.from_settings(arch.settings)


def supported_settings() -> frozenset[str]:
    """Return the settings that a checkpoint stores, in its args or by its tensors."""
    names = {*_BASIC_ARGS, *_OTHER_SETTINGS}
    for block in registry.block_classes():
        names |= {*block.megatron.args, *block.megatron.other_settings}
        names |= block.settings_shown_by_tensors()
    return frozenset(names)


def llama_values() -> Args:
    """Return the arguments that tell families apart, with their values in a Llama."""
    values = dict(_LLAMA_VALUES)
    for mapping in list_all_mappings():
        values = dict.fromkeys(mapping.switch) | values | dict(mapping.llama_values)
    return dict(sorted(values.items()))


def list_args_that_are_read() -> set[str]:
    names = {*_BASIC_ARGS.values(), *rope_args.KEYS, *llama_values()}
    for mapping in list_all_mappings():
        names |= {*mapping.args.values(), *mapping.other_args, *mapping.claimed_args}
    return names | {"group_query_attention", "norm_epsilon", "untie_embeddings_and_output_weights"}


def list_args_of_selected_blocks(args: Args) -> set[str]:
    """Return the arguments that are read by the blocks that a run's args select."""
    names: set[str] = set()
    for mapping in list_all_mappings():
        if mapping.is_selected(args):
            names |= {*mapping.switch, *mapping.args.values(), *mapping.other_args}
            names |= set(mapping.claimed_args)
    return names


def write_args(arch: Decoder) -> Args:
    """Return Megatron's arguments for a decoder's architecture, without the parallel sizes."""
    settings = arch.settings
    block_args: Args = {"window_size": None}
    for block in list_family_blocks(arch):
        block_args |= block.megatron.write_args(block, arch)
    block_args.setdefault("num_experts", None)
    args = as_config(settings, _BASIC_ARGS) | _FOR_BRIDGE
    args |= {
        "vocab_size": arch.vocab_size,
        "seq_length": arch.context_length,
        "group_query_attention": settings["num_kv_heads"] != settings["num_heads"],
        "untie_embeddings_and_output_weights": not arch.tied_embeddings,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "make_vocab_size_divisible_by": VOCAB_MULTIPLE,
    }
    args |= rope_args.write_args(arch, is_latent=bool(block_args.get("multi_latent_attention")))
    args |= {
        "normalization": "LayerNorm" if arch.norm_type == "layer" else "RMSNorm",
        **dict.fromkeys(_ZERO_CENTRED, arch.norm_type == "zero_centred"),
        "add_bias_linear": settings["mlp_bias"],
        "mtp_num_layers": arch.mtp_layers or None,
    }
    return args | block_args


def read_args(all_args: Args, where: str) -> Settings:
    """Return the settings in a run's args. Raise UnsupportedError to name unsupported args."""
    claimants = [
        each for each in list_all_mappings() if each.claimed_args and each.is_selected(all_args)
    ]
    claimed = {key for mapping in claimants for key in mapping.claimed_args}
    args = {key: value for key, value in all_args.items() if key not in claimed}
    settings = pick_settings(args, _BASIC_ARGS)
    # num_query_groups may be a stale default, and kv_channels is not a latent head's size.
    if args.get("group_query_attention") is False:
        settings.pop("num_kv_heads", None)
    if args.get("multi_latent_attention"):
        settings.pop("head_dim", None)
    if (untied := args.get("untie_embeddings_and_output_weights")) is not None:
        settings["tied_embeddings"] = not untied
    if "position_embedding_type" not in list_args_of_selected_blocks(all_args):
        settings |= rope_args.read_args(args, where)
    settings |= _read_norms_and_biases(args)
    settings |= pick_optional_args(args, {"mtp_layers": "mtp_num_layers"}, {"mtp_layers": 0})
    # Blocks that an argument switches on are read last, to override those that need no switch.
    for mapping in sorted(list_all_mappings(), key=lambda each: bool(each.switch)):
        settings |= mapping.read_args(all_args if mapping in claimants else args)
    return settings


def _read_norms_and_biases(args: Args) -> Settings:
    settings: Settings = {}
    norm = args.get("normalization")
    is_centred = any(args.get(key) for key in _ZERO_CENTRED)
    if norm not in (None, "RMSNorm", "LayerNorm") or (is_centred and norm == "LayerNorm"):
        refuse_args(args, "normalization", *_ZERO_CENTRED)
    if norm == "LayerNorm":
        settings["norm_type"] = "layer"
    elif any(key in args for key in _ZERO_CENTRED):
        settings["norm_type"] = "zero_centred" if is_centred else "rms"
    if (has_biases := args.get("add_bias_linear")) is not None:
        settings |= {"out_bias": has_biases, "mlp_bias": has_biases}
    if has_biases:
        settings["qkv_bias"] = True
    return settings


def unsupported_values(arch: Decoder) -> Iterator[str]:
    """Describe each setting whose value Megatron cannot express."""
    yield from rope_args.unsupported_values(arch.rope)
    qkv_bias, out_bias, mlp_bias = (arch.settings[f"{n}_bias"] for n in ("qkv", "out", "mlp"))
    if out_bias != mlp_bias or (mlp_bias and not qkv_bias):
        yield "biases on only one of attention and the MLP (attention_bias, mlp_bias)"
    is_gpt_model = not hybrid.is_needed(arch)
    if is_gpt_model and any(len(layer) < 2 for layer in arch.components[TEXT].layers):
        yield "a layer with only one block (GPTModel's have attention and an MLP)"
    if is_gpt_model and arch.mtp_layers and not _has_last_layers_spec(arch):
        yield "an MTP layer unlike the last layer (source.skip=[mtp] leaves it out)"
    for block in list_family_blocks(arch):
        yield from block.megatron.unsupported_values(block)


def _has_last_layers_spec(arch: Decoder) -> bool:
    """Return whether the last layer's spec, which GPTModel gives its MTP layers, builds them."""
    _projection, *mtp_blocks = arch.components[MTP].layers[0]
    last_blocks = arch.components[TEXT].layers[-1]
    if list(map(type, mtp_blocks)) != list(map(type, last_blocks)):
        return False
    pairs = zip(mtp_blocks, last_blocks, strict=True)
    return all(block.megatron.has_same_spec(block, other) for block, other in pairs)
