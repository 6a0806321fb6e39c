"""The changes to peft's LoraConfig that the differential test makes, and the adapters it edits."""

from typing import NamedTuple

import torch

TOKENS = torch.arange(24)[None] % 16 + 2
IMAGE_TOKEN = 19
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 20}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_position_embeddings": 32}
LLAMA = SIZES | {"intermediate_size": 24, "num_key_value_heads": 1, "tie_word_embeddings": False}
VISION = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "image_size": 4}
MODELS = {
    "llama": ("llama", LLAMA),
    "tied": ("llama", LLAMA | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", LLAMA),
    "qwen3_moe": (
        "qwen3_moe",
        LLAMA | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    ),
    "opt": (
        "opt",
        SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16, "tie_word_embeddings": False},
    ),
    "gpt2": ("gpt2", SIZES),
    "gpt_bigcode": ("gpt_bigcode", SIZES),
    "gemma3": (
        "gemma3",
        {
            "text_config": LLAMA | {"head_dim": 8, "tie_word_embeddings": True},
            "vision_config": VISION | {"num_attention_heads": 2, "patch_size": 2},
            "mm_tokens_per_image": 1,
            "image_token_index": IMAGE_TOKEN,
        },
    ),
}

ABSENT = "(absent)"
INITIALISATIONS = (
    True, False, "gaussian", "eva", "orthogonal", "mica", "nora",
    "olora", "pissa", "pissa_niter_2", "corda", "astra", "loftq", "lora_ga",
)  # fmt: skip
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
VOCABULARY = ["embed_tokens", "lm_head"]
# Each field's other values.
VALUES = {
    "alora_invocation_tokens": [[3, 7], []],
    "alpha_pattern": [{"v_proj": 3}, {r"layers\.1\..*": 5, "q_proj": 7}, {"proj": 2}],
    "arrow_config": [{}, {"top_k": 1}],
    "astra_config": [{}],
    "auto_mapping": [{"base_model_class": "OtherModel", "parent_library": "other"}],
    "base_model_name_or_path": ["/another/model"],
    "bias": ["all", "lora_only", "none"],
    "corda_config": [{"corda_method": "kpm"}],
    "ensure_weight_tying": [True, False],
    "eva_config": [{"rho": 1.5, "adjust_scaling_factors": False}],
    "exclude_modules": [["v_proj"], ["proj"], r".*\.1\..*", ["k_proj"], "q_proj", ["experts"]],
    "fan_in_fan_out": [True, False],
    "inference_mode": [False],
    "init_lora_weights": list(INITIALISATIONS),
    "kasa_config": [{}, {"beta": 0.1}],
    "layer_replication": [[[0, 2], [1, 2]], []],
    "layers_pattern": ["layers", ["blocks", "lay.rs"], "blocks"],
    "layers_to_transform": [0, [1], [0, 1], [0, 1, 9], [], None],
    "loftq_config": [{"loftq_bits": 4, "loftq_iter": 1}],
    "lora_alpha": [5, 2.5, ABSENT],
    "lora_bias": [True, False, ABSENT],
    "lora_dropout": [0.5],
    "lora_ga_config": [{"direction": "ArBr"}],
    "megatron_config": [{"num_layers": 2}],
    "megatron_core": ["another.core"],
    "modules_to_save": [
        ["norm"], ["classifier", "score"], ["lm_head"], ["embed_tokens"], VOCABULARY, ["mlp"],
        ["layernorm"], ["v_proj"], None,
    ],
    "monteclora_config": [{}, {"num_samples": 2}],
    "peft_type": ["IA3", "ADALORA"],
    "peft_version": ["0.18.0", ABSENT],
    "qalora_group_size": [4],
    "r": [2, ABSENT],
    "rank_pattern": [{"v_proj": 2}, {"nothing": 2}],
    "revision": ["other"],
    "runtime_config": [{"ephemeral_gpu_offload": True}],
    "target_modules": [
        ["q_proj"], ["q_proj", "k_proj", "v_proj"], ["q_proj", "v_proj", "not_there"], "all-linear",
        r".*\.[qv]_proj", r".*\.0\..*[qv]_proj", "q_proj", ["layers.1.self_attn.q_proj", "v_proj"],
        ["q_proj", "gate_proj", "up_proj", "down_proj"], ["q_proj", *VOCABULARY], [], None, ABSENT,
    ],
    "target_parameters": [STACKS, STACKS[:1], STACKS[1:], ["o_proj.weight"], ["gate.weight"], None],
    "task_type": ["FEATURE_EXTRACTION", "SEQ_CLS", None],
    "trainable_token_indices": [
        [7, 3], [11, 15], {"embed_tokens": [3, 7]}, {"lm_head": [3, 7]},
        {"embed_tokens": [3, 7], "lm_head": [3, 7]}, {"embed_tokens": [3, 7], "lm_head": [5]}, None,
    ],
    "use_bdlora": [{}, {"target_modules_bd_a": ["q_proj"], "nblocks": 2, "match_strict": False}],
    "use_dora": [True],
    "use_qalora": [True],
    "use_rslora": [True],
    "velora_config": [{}, {"num_groups": 2}],
}  # fmt: skip
SELECTING = ("target_modules", "exclude_modules", "layers_to_transform")
TYING = ("ensure_weight_tying", "modules_to_save", "trainable_token_indices")


class Start(NamedTuple):
    """An adapter, with the fields that are edited after saving it, and those it is created with."""

    model: str
    settings: dict
    edited: tuple[str, ...]
    created: tuple[str, ...] = ()


ENSURED = {"ensure_weight_tying": True}
BOTH_ADAPTED = {"target_modules": ["q_proj", *VOCABULARY]}
# Creating an adapter with one of these makes no LoRA language model, or only records the value.
NOT_CREATED = (
    "auto_mapping", "base_model_name_or_path", "inference_mode", "megatron_config", "megatron_core",
    "peft_type", "peft_version", "revision", "runtime_config", "task_type",
)  # fmt: skip
STARTS = {
    "plain": Start("llama", {}, (*VALUES,), (*(f for f in VALUES if f not in NOT_CREATED),)),
    "random": Start("llama", {"init_lora_weights": False}, ("target_modules",)),
    "wide": Start("llama", {"target_modules": "all-linear"}, SELECTING[:2]),
    "one layer": Start(
        "llama",
        {"layers_to_transform": [1]},
        ("layers_pattern", "layers_to_transform"),
        ("layers_pattern",),
    ),
    "biases": Start("qwen2", {"lora_bias": True, "bias": "all"}, ("bias", "lora_bias"), ("bias",)),
    "tied": Start("tied", {}, TYING[:1], TYING),
    "tied, adapted": Start("tied", BOTH_ADAPTED, TYING[:1]),
    "tied, adapted as one": Start("tied", BOTH_ADAPTED | ENSURED, TYING[:1]),
    "tied, saved": Start("tied", {"modules_to_save": VOCABULARY}, TYING[:1]),
    "tied, head saved": Start("tied", {"modules_to_save": ["lm_head"]}, TYING[:2]),
    "tied, saved as one": Start("tied", {"modules_to_save": VOCABULARY} | ENSURED, TYING[:1]),
    "tied, rows": Start("tied", {"trainable_token_indices": [3, 7]}, TYING[2:]),
    "experts": Start(
        "qwen3_moe",
        {"target_parameters": STACKS},
        ("exclude_modules", "layers_to_transform", "target_parameters", "peft_version"),
        ("target_modules", "target_parameters", "use_rslora"),
    ),
    "square": Start("opt", {}, ("fan_in_fan_out",), ("fan_in_fan_out", "bias")),
    "conv1d": Start("gpt2", {"target_modules": ["c_proj"]}, ("fan_in_fan_out",), ("bias",)),
    "bigcode": Start("gpt_bigcode", {"target_modules": ["c_proj"]}, ("fan_in_fan_out",)),
    "vision": Start("gemma3", {}, SELECTING[1:], SELECTING[:1]),
}


@torch.no_grad()
def compute_logits(model):
    inputs = {"input_ids": TOKENS.clone()}
    if model.config.model_type == "gemma3":
        inputs["input_ids"][0, 1] = IMAGE_TOKEN
        inputs["pixel_values"] = torch.linspace(-1, 1, 48).view(1, 3, 4, 4).sin()
    return model.eval()(**inputs).logits


def list_changes(start):
    """Return how each change is made, its field and its value."""
    edits = [("edited", field, value) for field in start.edited for value in VALUES[field]]
    made = [("created", field, value) for field in start.created for value in VALUES[field]]
    return edits + [change for change in made if change[2] != ABSENT]
