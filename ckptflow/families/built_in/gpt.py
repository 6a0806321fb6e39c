"""GPT-2, which is Megatron's default model, and GPT-NeoX."""

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.mlp import PlainMlp
from ckptflow.families.config_mappings import ATTENTION_BIAS, activation_key
from ckptflow.families.family import Family
from ckptflow.model.config import Config, ConfigMapping, read_size
from ckptflow.model.rule import Rule, ShortTable, Table, with_biases
from ckptflow.model.settings import Settings

_GELUS = {"gelu": ("gelu",), "gelu_tanh": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")}


def _read_ffn_size(config: Config) -> Settings:
    return {"ffn_size": read_size(config, "n_inner") or 4 * read_size(config, "n_embd")}


_FFN_SIZE = ConfigMapping(
    settings=("ffn_size",),
    keys=("n_inner",),
    read=_read_ffn_size,
    write=lambda settings: {"n_inner": settings["ffn_size"]},
)


def _weights_and_biases(modules: ShortTable) -> Table:
    """Return the rules for each module's weight, each followed by the rule for its bias."""
    rules: Table = {}
    for module, rule in modules.items():
        rules |= with_biases({f"{module}.weight": rule})
    return rules


_GPT2 = Family(
    model_type="gpt2",
    hf_class="GPT2LMHeadModel",
    blocks=(Attention, PlainMlp),
    fixed_settings={
        "norm_type": "layer",
        "learned_positions": True,
        "qkv_bias": True,
        "out_bias": True,
        "mlp_bias": True,
    },
    config_keys={
        "num_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_heads": "n_head",
        "norm_eps": "layer_norm_epsilon",
        "context_length": "n_positions",
        **dict.fromkeys(("num_kv_heads", "head_dim", "ffn_size", "rope_theta"), None),
    },
    config_mappings=(_FFN_SIZE, activation_key("activation_function", _GELUS)),
    config_defaults={
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
        "n_positions": 1024,
    },
    config_aliases={
        "hidden_size": "hidden_size",
        "num_hidden_layers": "num_layers",
        "num_attention_heads": "num_heads",
        "max_position_embeddings": "context_length",
    },
    fixed_config={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    ignored_config_keys=(
        "_num_labels", "attn_pdrop", "embd_pdrop", "n_ctx", "n_special", "output_past",
        "predict_special_tokens", "reorder_and_upcast_attn", "resid_pdrop", "summary_activation",
        "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj",
    ),
    classifiers=("Sequence",),
    layer_prefix="transformer.h.{layer}.",
    tensor_names=_weights_and_biases(
        {
            "ln_1": "attention_norm",
            "attn.c_attn": Rule(("q", "k", "v"), transposed=True),
            "attn.c_proj": Rule("o", transposed=True),
            "ln_2": "mlp_norm",
            "mlp.c_fc": Rule("up", transposed=True),
            "mlp.c_proj": Rule("down", transposed=True),
        }
    ),
    outer_tensor_names={
        "transformer.wte.weight": "embed",
        "transformer.wpe.weight": "positions",
        **with_biases({"transformer.ln_f.weight": "final_norm"}),
    },
    is_preferred=True,
)  # fmt: skip

_NEOX = Family(
    model_type="gpt_neox",
    hf_class="GPTNeoXForCausalLM",
    blocks=(Attention, PlainMlp),
    fixed_settings={"norm_type": "layer", "mlp_bias": True},
    config_keys={
        "norm_eps": "layer_norm_eps",
        "parallel_residual": "use_parallel_residual",
        "rope_theta": "rotary_emb_base",
        "rotary_fraction": "rotary_pct",
        **dict.fromkeys(("num_kv_heads", "head_dim"), None),
    },
    config_mappings=(ATTENTION_BIAS, activation_key("hidden_act", _GELUS)),
    config_defaults={
        "layer_norm_eps": 1e-5,
        "use_parallel_residual": True,
        "attention_bias": True,
        "rotary_emb_base": 10000,
        "rotary_pct": 0.25,
        "hidden_act": "gelu",
    },
    config_aliases={"head_dim": "head_dim"},
    ignored_config_keys=(
        "attention_probs_dropout_prob",
        "hidden_dropout",
        "hidden_dropout_prob",
        "is_decoder",
        "partial_rotary_factor",
        "rope_theta",
    ),
    classifiers=("Sequence",),
    layer_prefix="gpt_neox.layers.{layer}.",
    tensor_names=_weights_and_biases(
        {
            "input_layernorm": "attention_norm",
            "attention.query_key_value": Rule(("q", "k", "v"), interleave="num_heads"),
            "attention.dense": "o",
            "post_attention_layernorm": "mlp_norm",
            "mlp.dense_h_to_4h": "up",
            "mlp.dense_4h_to_h": "down",
        }
    ),
    outer_tensor_names={
        "gpt_neox.embed_in.weight": "embed",
        **with_biases({"gpt_neox.final_layer_norm.weight": "final_norm"}),
        "embed_out.weight": "head",
    },
    is_preferred=True,
)

FAMILIES = [_GPT2, _NEOX]
