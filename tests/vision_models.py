"""Tiny vision-language models, saved as their publishers save them, and a prompt with an image."""

import copy

import torch
import transformers
from safetensors.torch import save_file

from tests import model_configs, models, support

IMAGE, VIDEO, START, END = 120, 121, 122, 123


def _mrope(*section, **more):
    """The base is low, so that every frequency rotates within a few tokens."""
    rope = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": list(section)}
    return {"rope_parameters": rope | more}


_TEXT = model_configs.TOKEN_IDS | {
    "vocab_size": 128,
    "hidden_size": 96,
    "intermediate_size": 88,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 3e-4,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 20}
_QWEN3 = _TEXT | _mrope(3, 3, 2, mrope_interleaved=True)
_QWEN3_5 = (
    _TEXT
    | _mrope(3, 3, 2, mrope_interleaved=True, partial_rotary_factor=0.5)
    | {key: value for key, value in model_configs.DELTA_NET.items() if key.startswith("linear_")}
    | {
        "head_dim": 32,
        "full_attention_interval": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    }
)
_GLM = _TEXT | _EXPERTS | _mrope(2, 1, 1, partial_rotary_factor=0.5)
_GLM |= {"n_routed_experts": 4, "use_qk_norm": False}
# Bridge gives half of Gemma's norms this epsilon, whatever the config says.
_GEMMA = _TEXT | {"sliding_window": 7, "query_pre_attn_scalar": 22, "rms_norm_eps": 1e-5}
_KIMI = {
    key: value
    for key, value in (_TEXT | model_configs.LATENT).items()
    if value is not model_configs.ABSENT
}
_QWEN_ENCODER = {
    "depth": 4,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_heads": 4,
    "patch_size": 4,
    "out_hidden_size": _TEXT["hidden_size"],
}
_LEARNED = _QWEN_ENCODER | {"num_position_embeddings": 25}
_DEEPSTACK = _LEARNED | {"deepstack_visual_indexes": [0, 1, 3]}
_VIT = {
    "num_hidden_layers": 3,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "patch_size": 4,
}
_GEMMA4 = _TEXT | {"layer_types": [*["sliding_attention"] * 2, "full_attention"] * 2}
_GEMMA4_ENCODER = _VIT | {
    "num_key_value_heads": 2,
    "head_dim": 12,
    "pooling_kernel_size": 2,
    "position_embedding_size": 9,
}
_AUDIO_ENCODER = {
    "num_hidden_layers": 2,
    "hidden_size": 24,
    "num_attention_heads": 2,
    "subsampling_conv_channels": [16, 6],
    "conv_kernel_size": 3,
    "output_proj_dims": 28,
}


def _gemma4(own, **more):
    present = {key: value for key, value in own.items() if value is not model_configs.ABSENT}
    return _GEMMA4 | present | {"layer_types": _GEMMA4["layer_types"]} | more


_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN_IDS = _IDS | {"vision_start_token_id": START, "vision_end_token_id": END}
_TIED = {"tie_word_embeddings": True}
# By model_type, if that has one model: the text config, the vision config and the outer keys.
MODELS = {
    "qwen3_5": (_QWEN3_5 | _TIED, _LEARNED, _QWEN_IDS | _TIED),
    "qwen3_5_moe": (
        _QWEN3_5 | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 52},
        _LEARNED,
        _QWEN_IDS,
    ),
    "qwen3_vl": (_QWEN3, _DEEPSTACK, _QWEN_IDS),
    "qwen3_vl_moe": (
        _QWEN3 | _EXPERTS | {"num_experts": 4, "tie_word_embeddings": False},
        _DEEPSTACK,
        _QWEN_IDS,
    ),
    "qwen2_5_vl": (
        _TEXT | _mrope(2, 3, 3),
        _QWEN_ENCODER | {"window_size": 16, "fullatt_block_indexes": [1, 3]},
        _QWEN_IDS,
    ),
    "glm4v_moe": (_GLM, _QWEN_ENCODER | {"image_size": 20}, _IDS | {"image_start_token_id": START}),
    "gemma3": (
        _GEMMA,
        _VIT | {"image_size": 16, "vision_use_head": False},
        {"image_token_index": IMAGE, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        _gemma4(model_configs.GEMMA4_E2B, vocab_size_per_layer_input=128),
        _GEMMA4_ENCODER | {"use_clipped_linears": True},
        _IDS | {"audio_token_id": 124, "audio_config": _AUDIO_ENCODER},
    ),
    "gemma4_moe": (
        _gemma4(model_configs.GEMMA4_MOE, use_bidirectional_attention="vision"),
        _GEMMA4_ENCODER | {"standardize": True},
        _IDS,
    ),
    "kimi_k25": (
        _KIMI | {"num_key_value_heads": 6},
        _VIT | {"pos_emb_height": 5, "pos_emb_width": 5},
        _QWEN_IDS | {"projection_hidden_size": 32, "tie_word_embeddings": False},
    ),
}
_AS_PUBLISHED = {
    "gemma3": {"vision_tower.": "vision_tower.vision_model."},
    "kimi_k25": {
        "language_model.model.blocks.": "language_model.model.layers.",
        "model.mm_projector.": "mm_projector.",
        "model.vision_tower.": "vision_tower.",
        "vision_tower.encoder.patch_embed.": "vision_tower.patch_embed.",
    },
}


def model_type_of(name):
    return "gemma4" if name == "gemma4_moe" else name.removesuffix("_mtp")


def strongest_check(name):
    return "exact" if name.startswith("gemma4") else "logits"


def build(name, seed=0, text=None, vision=None, **outer):
    own_text, own_vision, own_outer = copy.deepcopy(MODELS[name])
    config = transformers.AutoConfig.for_model(
        model_type_of(name),
        text_config=own_text | (text or {}),
        vision_config=own_vision | (vision or {}),
        **own_outer | outer,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    models.temper(models.randomise(model, seed), seed)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if weight.ndim > 3:  # a convolution sums over all but its first axis
                weight.mul_(weight[0, ..., 0].numel() ** -0.5)
            elif weight.ndim > 1 and "layers." in key:  # or six layers magnify rounding too much
                weight.mul_(0.7)
            elif "post_layernorm.weight" in key and name == "gemma3":  # temper centred it on 0
                weight.add_(1)
    return model


def save(name, folder, mtp=False, **changes):
    """Saves the tiny model under its publisher's keys, and returns the folder."""
    model = build(name, **changes)
    model.save_pretrained(folder, save_original_format=name != "qwen3_5_moe")
    tensors = _as_published(name, models.saved_tensors(folder))
    if mtp:
        tensors |= _make_mtp(name, folder, changes)
    save_file(tensors, folder / support.WEIGHTS, {"format": "pt"})
    return models.save_tokenizer(folder, model.config.text_config.vocab_size, pad_token="w0")


def _as_published(name, saved):
    tensors = {}
    for key, tensor in saved.items():
        for old, new in _AS_PUBLISHED.get(name, {}).items():
            key = new + key.removeprefix(old) if key.startswith(old) else key
        is_transposed = name == "qwen3_vl_moe" and ".experts." in key
        tensors[key] = (tensor.mT if is_transposed else tensor).contiguous().clone()
    return tensors


def _make_mtp(name, folder, changes):
    """transformers has no MTP layer, so the last layer of another model becomes one."""
    donor, config = build(name, seed=1, **changes), support.config_of(folder)
    is_qwen, text = name.startswith("qwen"), config["text_config"]
    layers, width = text["num_hidden_layers"], text["hidden_size"]
    prefix = "mtp.layers.0." if is_qwen else f"model.language_model.layers.{layers}."
    tensors = {}
    for key, tensor in donor.model.language_model.layers[-1].state_dict().items():
        if not key.startswith("mlp.experts."):
            tensors[prefix + key] = tensor
            continue
        matrices = key.removeprefix("mlp.experts.").split("_")[:-1]  # gate and up, or down
        for expert, fused in enumerate(tensor):
            for matrix, weight in zip(matrices, fused.chunk(len(matrices)), strict=True):
                tensors[f"{prefix}mlp.experts.{expert}.{matrix}_proj.weight"] = weight.clone()
    generator = torch.Generator().manual_seed(2)
    for part, qwens in models.MTP_PARTS.items():
        shape = (width, 2 * width) if part == "eh_proj.weight" else (width,)
        tensors[qwens if is_qwen else prefix + part] = torch.randn(shape, generator=generator) / 8
    count = {"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1}
    support.edit_json(folder / "config.json", text_config=text | count)
    return tensors


def prompt(name):
    """The model's arguments for text, an image and more text. It needs no processor."""
    generator = torch.Generator().manual_seed(1)
    count = 4 if name == "gemma3" else 12
    words = torch.randint(3, IMAGE, (30 - count,), generator=generator).tolist()
    ids = torch.tensor([[*words[:5], START, *[IMAGE] * count, END, *words[5:]]])
    if name == "gemma3":  # its encoder takes only squares
        pixels = torch.randn(1, 3, 16, 16, generator=generator)
        return {"input_ids": ids, "pixel_values": pixels, "token_type_ids": (ids == IMAGE).long()}
    if name == "gemma4":
        return {
            "input_ids": ids,
            "pixel_values": torch.rand(1, 6 * 8, 3 * 4 * 4, generator=generator),
            "image_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(8))[None],
            "mm_token_type_ids": (ids == IMAGE).int(),
        }
    grid = {"input_ids": ids, "image_grid_thw": torch.tensor([[1, 6, 8]])}  # swapped axes show
    if name == "kimi_k25":
        return grid | {"pixel_values": torch.randn(6 * 8, 3, 4, 4, generator=generator)}
    pixels = torch.randn(6 * 8, 3 * 2 * 4 * 4, generator=generator)
    return grid | {"pixel_values": pixels, "mm_token_type_ids": (ids == IMAGE).int()}


@torch.no_grad()
def logits(folder):
    name = support.config_of(folder)["model_type"]
    model = models.load_strictly(folder)
    for weight in model.parameters():  # its alignment in the file could choose another kernel
        weight.data = weight.clone()
    return model(**prompt(name)).logits


def assert_same_model(folder, expected):
    models.assert_same_tensors(models.saved_tensors(folder), models.saved_tensors(expected))
    assert torch.equal(logits(folder), logits(expected))
