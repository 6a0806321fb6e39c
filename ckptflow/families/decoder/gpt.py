"""GPT-2, which is Megatron's default model, and GPT-NeoX."""

from ckptflow.families.decoder.blocks import Attention, PlainMlp
from ckptflow.families.decoder.family import Family, register
from ckptflow.families.decoder.spellings import (
    ATTENTION_BIAS,
    GELUS,
    Spelling,
    activation,
    size,
)
from ckptflow.families.rule import Rule

_WHOLE_HEADS = {"num_kv_heads": "", "head_dim": ""}
_WIDTH = Spelling(
    ("ffn_size",),
    ("n_inner",),
    lambda config: {"ffn_size": size(config, "n_inner") or 4 * size(config, "n_embd")},
    lambda arch: {"n_inner": arch.ffn_size},
)


def _with_biases(rules: dict[str, Rule]) -> dict[str, Rule]:
    names = {}
    for module, rule in rules.items():
        biases = " ".join(f"{kind}_bias" for kind in rule.kinds.split())
        names[f"{module}.weight"] = rule
        names[f"{module}.bias"] = Rule(biases, interleave=rule.interleave)
    return names


register(
    Family(
        "gpt2",
        "GPT2LMHeadModel",
        layer=lambda *_: (Attention, PlainMlp),
        implied={"norm_type": "layer", "learned_positions": True}
        | {"qkv_bias": True, "out_bias": True, "mlp_bias": True},
        keys=_WHOLE_HEADS
        | {"num_layers": "n_layer", "hidden_size": "n_embd", "num_heads": "n_head", "ffn_size": ""}
        | {"norm_eps": "layer_norm_epsilon", "context_length": "n_positions", "rope_theta": ""},
        spellings=(_WIDTH, activation("activation_function", **GELUS)),
        defaults={"layer_norm_epsilon": 1e-5, "activation_function": "gelu_new"}
        | {"tie_word_embeddings": True, "n_positions": 1024},
        aliases={"hidden_size": "hidden_size", "num_hidden_layers": "num_layers"}
        | {"num_attention_heads": "num_heads", "max_position_embeddings": "context_length"},
        fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
        | {"add_cross_attention": False},
        harmless="""_num_labels attn_pdrop embd_pdrop n_ctx n_special output_past
            predict_special_tokens reorder_and_upcast_attn resid_pdrop summary_activation
            summary_first_dropout summary_proj_to_labels summary_type summary_use_proj""",
        scorers=("Sequence",),
        layers="transformer.h.{layer}.",
        names=_with_biases(
            {
                "ln_1": Rule("attention_norm"),
                "attn.c_attn": Rule("q k v", transposed=True),
                "attn.c_proj": Rule("o", transposed=True),
                "ln_2": Rule("mlp_norm"),
                "mlp.c_fc": Rule("up", transposed=True),
                "mlp.c_proj": Rule("down", transposed=True),
            }
        ),
        outer_names={
            "transformer.wte.weight": "embed",
            "transformer.wpe.weight": "positions",
            "transformer.ln_f.weight": "final_norm",
            "transformer.ln_f.bias": "final_norm_bias",
        },
        usual=True,
    ),
    Family(
        "gpt_neox",
        "GPTNeoXForCausalLM",
        layer=lambda *_: (Attention, PlainMlp),
        implied={"norm_type": "layer", "mlp_bias": True},
        keys=_WHOLE_HEADS
        | {"norm_eps": "layer_norm_eps", "parallel_residual": "use_parallel_residual"}
        | {"rope_theta": "rotary_emb_base", "rotary_fraction": "rotary_pct"},
        spellings=(ATTENTION_BIAS, activation("hidden_act", **GELUS)),
        defaults={"layer_norm_eps": 1e-5, "use_parallel_residual": True, "attention_bias": True}
        | {"rotary_emb_base": 10000, "rotary_pct": 0.25, "hidden_act": "gelu"},
        aliases={"head_dim": "head_dim"},
        harmless="""attention_probs_dropout_prob hidden_dropout hidden_dropout_prob is_decoder
            partial_rotary_factor rope_theta""",
        scorers=("Sequence",),
        layers="gpt_neox.layers.{layer}.",
        names=_with_biases(
            {
                "input_layernorm": Rule("attention_norm"),
                "attention.query_key_value": Rule("q k v", interleave="num_heads"),
                "attention.dense": Rule("o"),
                "post_attention_layernorm": Rule("mlp_norm"),
                "mlp.dense_h_to_4h": Rule("up"),
                "mlp.dense_4h_to_h": Rule("down"),
            }
        ),
        outer_names={
            "gpt_neox.embed_in.weight": "embed",
            "gpt_neox.final_layer_norm.weight": "final_norm",
            "gpt_neox.final_layer_norm.bias": "final_norm_bias",
            "embed_out.weight": "head",
        },
        usual=True,
    ),
)
