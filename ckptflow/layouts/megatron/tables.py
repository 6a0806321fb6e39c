"""Megatron-Core's names, and the other spellings that training leaves."""

import re
from collections.abc import Iterable
from typing import Any

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers.base import KeyPath
from ckptflow.families import Clip, Decoder
from ckptflow.layouts.megatron import hybrid
from ckptflow.layouts.table import COLUMNS, RANKS, ROWS, Rule, Table, table, with_biases
from ckptflow.tensors.recipes import Stored, Tensor, interned, reshape, select, transpose

LAYER = "decoder.layers.{layer}."
MTP = "mtp.layers.{layer}."
MTP_NAME = "transformer_layer"  # of the layer inside it, but in newer releases' rank files
EXPERT = "mlp.experts.local_experts.{expert}."
EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
FINAL_NORM = "decoder.final_layernorm."
_DECODER = {
    EMBEDDING: Rule("embed", ROWS),
    "embedding.position_embeddings.weight": Rule("positions"),
    **with_biases({FINAL_NORM + "weight": Rule("final_norm")}),
    HEAD: Rule("head", ROWS),
    MTP + "enorm.weight": Rule("mtp_embed_norm"),
    MTP + "hnorm.weight": Rule("mtp_hidden_norm"),
    MTP + "eh_proj.weight": Rule("mtp_proj", ROWS),
    MTP + "final_layernorm.weight": Rule("mtp_final_norm"),
}
_SCORE = with_biases({HEAD: Rule("score")})  # trainers put a plain linear layer in the head's place
_ATTENTION = {
    "self_attention.linear_qkv.weight": Rule("q k v", ROWS, interleave="num_kv_heads"),
    "self_attention.linear_proj.weight": Rule("o", COLUMNS),
}
_GROUPED_ATTENTION = with_biases(_ATTENTION) | table(
    "self_attention.",
    {
        "linear_qkv.weight": Rule("q q_gate k v", ROWS, interleave="num_kv_heads"),
        "q_layernorm.weight": "q_norm",
        "k_layernorm.weight": "k_norm",
        "core_attention.softmax_offset": Rule("sinks", ROWS),
        "linear_proj.post_layernorm.weight": "attention_post_norm",
    },
)
# torch_dist keeps each part of these under a key of its own.
DELTA_PARTS = {
    "self_attention.in_proj.weight": {
        "query": "delta_q", "key": "delta_k", "value": "delta_v", "z": "delta_z",
        "beta": "delta_b", "alpha": "delta_a",
    },
    "self_attention.conv1d.weight": {"query": "conv_q", "key": "conv_k", "value": "conv_v"},
}  # fmt: skip
_DELTA_NET = {
    **{k: Rule(" ".join(p.values()), ROWS, interleave=RANKS) for k, p in DELTA_PARTS.items()},
    "self_attention.A_log": Rule("delta_log_rate", ROWS),
    "self_attention.dt_bias": Rule("delta_a_bias", ROWS),
    "self_attention.out_norm.weight": Rule("delta_norm", offset=-1),  # zero-centred, as all others
    "self_attention.out_proj.weight": Rule("delta_o", COLUMNS),
}


def _mlp(prefix: str, alias: str) -> Table:
    return {
        prefix + "linear_fc1.weight": Rule(f"{alias}gate {alias}up", ROWS, interleave=RANKS),
        prefix + "linear_fc2.weight": Rule(f"{alias}down", COLUMNS),
    }


_MLPS = {
    **with_biases(_mlp("mlp.", "") | {"mlp.router.weight": Rule("router")}),
    "mlp.linear_fc2.post_layernorm.weight": Rule("mlp_post_norm"),
    "mlp.router.expert_bias": Rule("router_balance"),
    **with_biases(_mlp(EXPERT, "expert_")),
    **_mlp("mlp.shared_experts.", "shared_"),
    "mlp.shared_experts.gate_weight": Rule("shared_router"),
}
_CLIP_LAYER = {
    "mlp.linear_fc1.weight": Rule("up", ROWS),
    "mlp.linear_fc2.weight": Rule("down", COLUMNS),
}
_CLIP = {
    "class_token": Rule("class_token", unit_axes=2),
    "conv1.weight": Rule("patches"),
    "position_embeddings.weight": Rule("positions"),
    **with_biases({"ln_pre.weight": Rule("pre_norm")}),
}
# Transformer Engine keeps each norm inside the linear layer that follows it.
TE_ATTENTION_NORM = "self_attention.linear_qkv.layer_norm_weight"
TE_MLP_NORM = "mlp.linear_fc1.layer_norm_weight"
LOCAL_ATTENTION_NORM = "input_layernorm.weight"
LOCAL_MLP_NORM = "pre_mlp_layernorm.weight"


def _norms(naming: str | None) -> Table:
    if naming == "te":
        return {
            TE_ATTENTION_NORM: Rule("attention_norm", beside="k"),
            TE_MLP_NORM: Rule("mlp_norm", beside="up"),
        }
    return {LOCAL_ATTENTION_NORM: Rule("attention_norm"), LOCAL_MLP_NORM: Rule("mlp_norm")}


def _latent_attention(naming: str | None) -> Table:
    te = naming == "te"
    down = None if te else ROWS
    return table(
        "self_attention.",
        {
            "linear_q_proj.weight": Rule("latent_q", ROWS),
            "linear_q_down_proj.weight": Rule("q_down", down),
            "linear_q_up_proj.layer_norm_weight" if te else "q_layernorm.weight": "q_down_norm",
            "linear_q_up_proj.weight": Rule("q_up", ROWS),
            "linear_kv_down_proj.weight": Rule("kv_down", down),
            "linear_kv_up_proj.layer_norm_weight" if te else "kv_layernorm.weight": "kv_down_norm",
            "linear_kv_up_proj.weight": Rule("kv_up", ROWS),
            "linear_proj.weight": Rule("latent_o", COLUMNS),
        },
    )


def clip_table(naming: str | None) -> Table:
    return _CLIP | table(LAYER, with_biases(_norms(naming) | _ATTENTION | _CLIP_LAYER))


def decoder_table(naming: str | None, latent: bool) -> Table:
    norms = _norms(naming)
    if naming == "te":
        norms["self_attention.in_proj.layer_norm_weight"] = Rule("attention_norm", beside="delta_k")
        # No one linear layer follows these.
        norms[LOCAL_ATTENTION_NORM] = Rule("attention_norm", beside="kv_down")
        norms[LOCAL_MLP_NORM] = Rule("mlp_norm", beside="router")
    attention = _latent_attention(naming) if latent else _GROUPED_ATTENTION | _DELTA_NET
    return _DECODER | table(LAYER, with_biases(norms) | attention | _MLPS)


def table_of(arch: Decoder | Clip, naming: str | None) -> Table:
    if isinstance(arch, Clip):
        return clip_table(naming)
    return decoder_table(naming, bool(arch.kv_rank)) | (_SCORE if arch.num_labels else {})


def mtp_template(template: str, name: str | None = None) -> str:
    """A layer's key, as it is inside an MTP layer."""
    return template.replace(LAYER, f"{MTP}{name or MTP_NAME}.")


def naming_of(keys: Iterable[str]) -> Any:
    return "te" if any(key.endswith(".layer_norm_weight") for key in keys) else "local"


# The modules that Transformer Engine builds. Its strict load asks each for an ``_extra_state``.
_TE_MODULE = re.compile(
    r"(.*[./](linear_\w+|\w+_layernorm|ln_pre|(in|out|eh)_proj|out_norm|[eh]norm)\.)"
    r"weight(\.query)?"
)


def extra_state_key(key: str) -> str | None:
    """The entry that goes with a weight, if its module has one."""
    match = _TE_MODULE.fullmatch(key)
    return f"{match[1]}_extra_state" if match else None


def extra_states(keys: Iterable[str], naming: str | None) -> list[KeyPath]:
    """For a rank file, where an entry that the model lacks is an error too."""
    states = map(extra_state_key, keys) if naming == "te" else ()
    return [interned(tuple(state.split("/"))) for state in states if state]


_GROUPED = re.compile(r"(.*\.mlp\.experts)\.(linear_fc[12])\.(weight|bias)(\d+)")
_FUSED = re.compile(r"(.*\.mlp\.)experts\.weight([12])")


def plain_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As a GPTModel of its own has them in torch_dist."""
    for key in tensors:
        if "language_model." in key and "encoder.layers." in key:
            raise CkptflowError(
                f"{key} is a name of Megatron's legacy (non-Core) models, which are not supported."
            )
    renamed = {
        key.removeprefix("language_model.").replace(".mtp_model_layer.", f".{MTP_NAME}."): tensor
        for key, tensor in tensors.items()
    }
    return hybrid.as_gpt_tensors(renamed if len(renamed) == len(tensors) else tensors)


def usual_names(tensors: dict[str, Tensor], local_experts: int) -> dict[str, Tensor]:
    """Without ``_extra_state``, and with grouped-GEMM experts one by one."""
    result: dict[str, Tensor] = {}
    for key, tensor in plain_names(tensors).items():
        if "_extra_state" in key:
            continue
        fused = _FUSED.fullmatch(key)
        if fused and isinstance(tensor, Stored) and len(tensor.shape) == 2 and local_experts:
            limits.enforce("The number of tensors", len(result) + local_experts, limits.TENSORS)
            # Declared as hidden x (experts * width) or the reverse, but used as a stack.
            first, second = tensor.shape
            each = (
                (first, second // local_experts)
                if fused[2] == "1"
                else (first // local_experts, second)
            )
            stack = reshape(tensor, (local_experts, *each))
            for expert in range(local_experts):
                name = f"{fused[1]}experts.local_experts.{expert}.linear_fc{fused[2]}.weight"
                result[name] = transpose(select(stack, expert))
        else:
            result[_GROUPED.sub(r"\1.local_experts.\4.\2.\3", key)] = tensor
    return result
