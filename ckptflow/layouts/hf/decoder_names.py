"""A decoder's tensors in transformers: their usual keys, and the others that it also loads."""

import re
from collections.abc import Collection

from ckptflow.base import limits
from ckptflow.families import Decoder
from ckptflow.families.decoder.family import FAMILIES, Family
from ckptflow.layouts.table import Placer, Rule, Table, table
from ckptflow.tensors.recipes import Tensor, narrow, select

Tensors = dict[str, Tensor]
_MATRICES = ("gate", "up", "down")
_OUTER = {
    "model.embed_tokens.weight": "embed",
    "model.norm.weight": "final_norm",
    "lm_head.weight": "head",
    "score.weight": "score",
    "score.bias": "score_bias",
}
_LAYER = {
    "input_layernorm.weight": "attention_norm",
    **{f"self_attn.{n}_proj.weight": n for n in "qkvo"},
    **{f"self_attn.{n}_proj.bias": f"{n}_bias" for n in "qkvo"},
    **{f"self_attn.{n}_norm.weight": f"{n}_norm" for n in "qk"},
    "post_attention_layernorm.weight": "mlp_norm",
    **{f"mlp.{n}_proj.weight": n for n in _MATRICES},
    **{f"mlp.{n}_proj.bias": f"{n}_bias" for n in _MATRICES},
    "mlp.gate.weight": "router",
    "mlp.gate.e_score_correction_bias": "router_balance",
    **{f"mlp.experts.{{expert}}.{n}_proj.weight": f"expert_{n}" for n in _MATRICES},
    **{f"mlp.shared_experts.{n}_proj.weight": f"shared_{n}" for n in _MATRICES},
    "mlp.shared_expert_gate.weight": "shared_router",
}
_MTP = {
    "": {},
    "numbered on": {
        "model.layers.{layer}.enorm.weight": "mtp_embed_norm",
        "model.layers.{layer}.hnorm.weight": "mtp_hidden_norm",
        "model.layers.{layer}.eh_proj.weight": "mtp_proj",
        "model.layers.{layer}.shared_head.norm.weight": "mtp_final_norm",
    },
    "apart": {
        "mtp.pre_fc_norm_embedding.weight": "mtp_embed_norm",
        "mtp.pre_fc_norm_hidden.weight": "mtp_hidden_norm",
        "mtp.fc.weight": "mtp_proj",
        "mtp.norm.weight": "mtp_final_norm",
    },
}
_MTP_REPEATS = {
    "model.layers.{layer}.embed_tokens.weight": Rule("embed", beside="mtp_proj"),
    "model.layers.{layer}.shared_head.head.weight": Rule("head", beside="mtp_proj"),
}
_LAYER_NUMBER = re.compile(r"model\.layers\.(\d{1,9})\.")
_SHARED_EXPERTS = "mlp.shared_experts."
_STACKED_EXPERTS = re.compile(r"(\w+\.layers\.\d+\.)\w+\.experts\.(gate_up|down)_proj")
_TOWER = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)\.")
_TEXT_MODEL = re.compile(r"^(model\.language_model|language_model\.model)\.")


def _overridden(usual: dict[str, str], own: Table) -> Table:
    replaced = {kind for rule in own.values() for kind in rule.kinds.split()}
    return table("", {key: kind for key, kind in usual.items() if kind not in replaced}) | own


def family_table(family: Family) -> Table:
    layer = table(family.layers, _overridden(_LAYER, table("", family.names)))
    return _overridden(_OUTER, table("", family.outer_names)) | layer | table("", _MTP[family.mtp])


def table_of(arch: Decoder) -> Table:
    family = FAMILIES[arch.model_type]
    repeats = family.mtp == "numbered on" and arch.mtp_layers and arch.mtp_repeats_vocabulary
    return family_table(family) | (_MTP_REPEATS if repeats else {})


def placer(arch: Decoder) -> Placer:
    apart = FAMILIES[arch.model_type].mtp == "apart"

    def place(template: str, index: dict[str, int], _: int) -> list[tuple[str, str]]:
        if apart and index.get("layer") == arch.num_layers:
            template = template.replace("model.layers.{layer}.", "mtp.layers.0.")
        return [("", template.format_map(index))]

    return place


def key_of(kind: str, rules: Table) -> str:
    return next(key for key, rule in rules.items() if rule.kinds == kind)


def is_headless(keys: Collection[str], family: Family) -> bool:
    """Whether the model was saved from its base class, such as ``LlamaModel``."""
    rules = family_table(family)
    bare_embedding = key_of("embed", rules).partition(".")[2]
    return (
        bare_embedding in keys and key_of("head", rules) not in keys and "score.weight" not in keys
    )


def vision_encoder_keys(tensors: Tensors) -> list[str]:
    return [key for key in tensors if _TOWER.match(key)]


def mtp_keys(tensors: Tensors, num_layers: object) -> list[str]:
    """Those under ``mtp.``, and those of MTP layers that are numbered on from the last."""
    numbers = {key: int(m[1]) for key in tensors if (m := _LAYER_NUMBER.match(key))}
    extra = {number for key, number in numbers.items() if key.endswith(".eh_proj.weight")}
    extra = {number for number in extra if type(num_layers) is int and number >= num_layers}
    return [key for key in tensors if key.startswith("mtp.") or numbers.get(key) in extra]


def empty_shared_experts(arch: Decoder) -> dict[str, tuple[int, int]]:
    """Return the keys and shapes that transformers expects even with ``n_shared_experts=0``."""
    family, hidden = FAMILIES[arch.model_type], arch.hidden_size
    if arch.shared_ffn_size or not any("n_shared_experts" in s.keys for s in family.spellings):
        return {}
    shapes = {"gate": (0, hidden), "up": (0, hidden), "down": (hidden, 0)}
    return {
        f"{family.layers.format(layer=layer)}{_SHARED_EXPERTS}{name}_proj.weight": shape
        for layer in filter(arch.has_experts_at, range(arch.num_layers))
        for name, shape in shapes.items()
    }


def usual_names(tensors: Tensors, family: Family) -> Tensors:
    rules = family_table(family)
    tensors = {key: t for key, t in tensors.items() if t.size or _SHARED_EXPERTS not in key}
    if family.with_vision:
        inner = {key: _TEXT_MODEL.sub("model.", key) for key in tensors}
        tensors = _renamed(
            tensors, {k: v.removeprefix("language_model.") for k, v in inner.items()}
        )
    # transformers also loads a model that was saved without its outer class.
    root = family.layers.partition(".")[0] + "."
    inside = tuple({key.split(".")[1] + "." for key in rules if key.startswith(root)})
    tensors = _renamed(tensors, {key: root + key for key in tensors if key.startswith(inside)})
    tensors = _renamed(tensors, {"lm_head.weight": key_of("head", rules)})  # NeoX's, in memory
    return tensors if any(r.stacked for r in rules.values()) else _unstacked(tensors, family, rules)


def _renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    """Unless two keys would become one: that is then named as a tensor too many."""
    renamed = {names.get(key, key): tensor for key, tensor in tensors.items()}
    return renamed if len(renamed) == len(tensors) else tensors


def _unstacked(tensors: Tensors, family: Family, rules: Table) -> Tensors:
    """Experts that were saved as transformers holds them in memory, one by one."""
    keys = {rule.kinds: key.removeprefix(family.layers) for key, rule in rules.items()}
    result = dict(tensors)
    for name, stack in tensors.items():
        match = _STACKED_EXPERTS.fullmatch(name)
        if not match or len(stack.shape) != 3:
            continue
        limits.enforce(f"The number of experts in {name}", stack.shape[0], limits.REPEATS)
        limits.enforce("The number of tensors", len(result), limits.TENSORS)
        del result[name]
        layer, kinds = match[1], match[2].split("_")
        height = stack.shape[1] // len(kinds)
        for expert in range(stack.shape[0]):
            for number, kind in enumerate(kinds):
                stop = stack.shape[1] if kind == kinds[-1] else height
                key = layer + keys[f"expert_{kind}"].format(expert=expert)
                result[key] = narrow(select(stack, expert), 0, number * height, stop)
        if (router := f"{layer}mlp.gate.weight") in result:
            result[layer + keys["router"]] = result.pop(router)
    return result
