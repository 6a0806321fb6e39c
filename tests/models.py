"""Builds, saves and loads the tiny models of model_configs.py, with transformers."""

import copy
import json
import re
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.model_configs import ABSENT, ALL, SIZES, STAND_INS, VISION_CONFIGS

LOADERS = {
    "llama_reward": transformers.AutoModelForSequenceClassification,
    "qwen2_value": transformers.AutoModelForTokenClassification,
    "qwen3_5_vision": transformers.AutoModelForImageTextToText,
    "gemma3_vision": transformers.AutoModelForImageTextToText,
}
# DeepSeek's names for what surrounds an MTP layer, and Qwen's.
MTP_PARTS = {
    "enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "eh_proj.weight": "mtp.fc.weight",
    "shared_head.norm.weight": "mtp.norm.weight",
}
TOKENS = torch.randint(101, (2, 24), generator=torch.Generator().manual_seed(0))
LONG_TOKENS = torch.randint(101, (1, 160), generator=torch.Generator().manual_seed(0))


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * 1.5 * max(parameter.shape[-1], 1) ** -0.5)
            else:
                parameter.copy_(noise * 0.3 + name.endswith("weight"))
    return model.eval()


@torch.no_grad()
def temper(model, seed):
    """Mends what ``randomise`` leaves without effect, or ill-conditioned."""
    generator = torch.Generator().manual_seed(seed)
    zero_centred = model.config.model_type.startswith(("qwen3_next", "qwen3_5", "gemma3"))
    is_gemma4 = model.config.model_type.startswith("gemma4")
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):  # a buffer
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.2)
        elif name.endswith("A_log"):  # a delta net that forgets at once is unstable in fp32
            tensor.sub_(4)
        elif name.endswith("gate_up_proj_bias"):  # so that gpt-oss reaches its clamp
            tensor.mul_(25)
        elif name.endswith("layer_scalar"):  # a buffer
            tensor.uniform_(0.6, 1.2, generator=generator)
        elif name.endswith(("put_min", "put_max")):  # bounds, which are infinite at first
            tensor.copy_(tensor.sign() * (2 + torch.rand((), generator=generator)))
        elif name.endswith("tid2eid"):  # each token's experts, all different
            scores = torch.rand(len(tensor), model.config.n_routed_experts, generator=generator)
            tensor.copy_(scores.argsort()[:, : tensor.shape[1]])
        elif name.endswith("std_bias"):
            tensor.normal_(generator=generator)
        elif name.endswith(("router.scale", "per_expert_scale", "std_scale")):
            tensor.uniform_(0.5, 2, generator=generator)
        elif is_gemma4 and name.endswith("q_norm.weight"):  # its scores have no other scale
            tensor.mul_(0.3)
        elif zero_centred and name.endswith("norm.weight") and "linear_attn" not in name:
            tensor.sub_(1)
    return model


def decoder(name, seed=0, **changes):
    """The model that transformers builds, which never has an MTP layer."""
    model_type, own = ALL[name]
    model_type, _ = STAND_INS.get(model_type, (model_type, None))
    settings = {k: copy.deepcopy(v) for k, v in (SIZES | own | changes).items() if v is not ABSENT}
    if model_type in VISION_CONFIGS:
        settings = {
            "text_config": settings,
            "vision_config": dict(VISION_CONFIGS[model_type]),
            "tie_word_embeddings": settings["tie_word_embeddings"],
        }
    if model_type == "gemma3":
        settings["mm_tokens_per_image"] = 4
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = LOADERS.get(name, transformers.AutoModelForCausalLM).from_config(config)
    return temper(randomise(model, seed), seed)


def save(name, folder, **changes):
    """Saves the tiny model as its publisher would, and returns the folder."""
    model = decoder(name, **changes)
    model.save_pretrained(folder, save_original_format=name != "qwen3_5_moe")
    model_type = "kimi_k2" if name == "kimi_k2" else ALL[name][0]
    if model_type == "deepseek_v4":
        donor = decoder(name, seed=1, **changes) if name.endswith("_mtp") else None
        _use_deepseek_v4s_keys(folder, donor)
    elif name.endswith("_mtp"):
        _add_mtp(folder, model.config, decoder(name, seed=1, **changes), model_type)
    if model_type in STAND_INS:
        _amend_config(folder, model_type=model_type, architectures=[STAND_INS[model_type][1]])
    if model_type == "bailing_moe_v2":
        _use_bailings_keys(folder)
    return folder


def _use_bailings_keys(folder):
    config = json.loads((folder / "config.json").read_text())
    config["num_experts"] = config.pop("n_routed_experts")
    config["num_shared_experts"] = config.pop("n_shared_experts")
    config["use_qkv_bias"] = config.pop("attention_bias")
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _as_deepseek_v4_has_them(folder):
    """transformers saves a mixture of the release's keys and its own."""
    renames = {
        r"^model\.": "",
        r"^embed_tokens\.": "embed.",
        r"^lm_head\.": "head.",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    }
    tensors = {}
    for key, tensor in saved_tensors(folder).items():
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        tensors[key] = tensor.int() if key.endswith("tid2eid") else tensor.clone()
    return tensors


def _use_deepseek_v4s_keys(folder, donor):
    """The MTP layer has the first layer's attention of ``donor``, and its last layer's experts."""
    tensors = _as_deepseek_v4_has_them(folder)
    if donor:
        donor.save_pretrained(folder)
        last, width = donor.config.num_hidden_layers - 1, donor.config.hidden_size
        for key, tensor in _as_deepseek_v4_has_them(folder).items():
            taken = rf"layers\.0\.(?=\w*attn)|layers\.{last}\.(?=\w*ffn)|(?=hc_head|norm)"
            if match := re.match(taken, key):
                tensors["mtp.0." + key[match.end() :]] = tensor
        generator = torch.Generator().manual_seed(2)
        for letter in "eh":
            noise = torch.randn(width + 1, width, generator=generator)
            tensors[f"mtp.0.{letter}norm.weight"] = 1 + 0.3 * noise[0]
            tensors[f"mtp.0.{letter}_proj.weight"] = noise[1:] * width**-0.5
        tensors["mtp.0.emb.tok_emb.weight"] = tensors["embed.weight"].clone()
        tensors["mtp.0.head.weight"] = tensors["head.weight"].clone()
        _amend_config(folder, num_nextn_predict_layers=1)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _mtp_keys(model_type, layers):
    """Returns the prefix of a family's MTP layer, and its key for each of DeepSeek's parts."""
    if model_type.startswith("qwen"):
        return "mtp.layers.0.", MTP_PARTS
    prefix, names = f"model.layers.{layers}.", ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
    if model_type in ("hy_v3", "bailing_moe_v2"):
        names[-1] = "final_layernorm"
    if model_type == "nemotron_h":
        prefix, names = "mtp.layers.", ["0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"]
    if model_type == "mimo":
        prefix = "model.mtp_layers.0."
        names = ["token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"]
    return prefix, {
        part: f"{prefix}{name}.weight" for part, name in zip(MTP_PARTS, names, strict=True)
    }


def _amend_config(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys, indent=2))


def _add_mtp(folder, config, donor, model_type):
    """transformers saves no MTP layer, so the last layer of another model becomes one."""
    tensors = {key: tensor.clone() for key, tensor in saved_tensors(folder).items()}
    qwen, layers = model_type.startswith("qwen"), config.num_hidden_layers
    prefix, keys = _mtp_keys(model_type, layers)
    copied = {layers - 1: prefix}
    if model_type == "glm_moe_dsa":  # the last with an indexer
        copied = {layers - 2: prefix}
    if model_type == "nemotron_h":  # attention, and experts
        copied = {layers - 2: f"{prefix}0.", layers - 1: f"{prefix}1."}
    donor.save_pretrained(folder)
    for key, tensor in saved_tensors(folder).items():
        for layer, new_prefix in copied.items():
            _, found, rest = key.partition(f".layers.{layer}.")
            if found:
                tensors[new_prefix + rest] = tensor.clone()

    generator, width = torch.Generator().manual_seed(2), config.hidden_size
    for part, key in keys.items():
        if part == "eh_proj.weight":
            tensor = torch.randn(width, 2 * width, generator=generator) * width**-0.5
        else:
            tensor = torch.randn(width, generator=generator) * 0.3 + (0 if qwen else 1)
        tensors[key] = tensor
    if config.model_type == "deepseek_v3":
        tensors[prefix + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[prefix + "shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _amend_config(folder, **{"mtp_num_hidden_layers" if qwen else "num_nextn_predict_layers": 1})


def add_unused_kv(folder):
    """Gives Gemma 4's layers that share KV the unused keys and values that published files have."""
    tensors = {key: tensor.clone() for key, tensor in saved_tensors(folder).items()}
    for key in [key for key in tensors if key.endswith("self_attn.q_norm.weight")]:
        module, head_dim = key.removesuffix("q_norm.weight"), len(tensors[key])
        if f"{module}k_norm.weight" in tensors:
            continue
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        tensors[f"{module}k_norm.weight"] = tensors[key] + 1
        for name in "kv":
            shape = (text["num_key_value_heads"] * head_dim, text["hidden_size"])
            tensors[f"{module}{name}_proj.weight"] = torch.full(shape, 0.5)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def phi3():
    sizes = {key: value for key, value in SIZES.items() if key != "head_dim"}
    config = transformers.Phi3Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return randomise(transformers.Phi3ForCausalLM(config))


def save_tokenizer(folder, size=SIZES["vocab_size"], end=7, **special):
    """One word for each id, and "<end>" at ``end``."""
    words = {"<end>" if number == end else f"w{number}": number for number in range(size)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", **special
    )
    fast.save_pretrained(folder)
    return folder


def load_config(folder):
    stated = json.loads((folder / "config.json").read_text())
    if stated["model_type"] in STAND_INS:
        known, _ = STAND_INS[stated["model_type"]]
        return transformers.CONFIG_MAPPING[known].from_dict(stated | {"model_type": known})
    return transformers.AutoConfig.from_pretrained(folder)


def _loader(config):
    """The class that the config names, if a causal model's would not load all of it."""
    named = (config.architectures or [""])[0]
    if named.endswith(("Classification", "ForConditionalGeneration")):
        return getattr(transformers, named)
    return transformers.AutoModelForCausalLM


def load_strictly(folder, kind=None):
    folder, given = Path(folder), {}
    if kind is None:
        given["config"] = load_config(folder)
        kind = _loader(given["config"])
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **given
    )
    # transformers passes over an MTP layer only at the number that it has in the published models.
    text_config = model.config.get_text_config()
    if hasattr(text_config, "num_nextn_predict_layers"):
        mtp = rf"model\.((language_model\.)?layers\.{text_config.num_hidden_layers}|mtp_layers)\."
        report["unexpected_keys"] = [k for k in report["unexpected_keys"] if not re.match(mtp, k)]
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def logits(folder, tokens=TOKENS):
    """Of a reward or value model, the score at every position."""
    model = load_strictly(folder)
    if hasattr(model, "score"):
        return model.score(model.model(tokens).last_hidden_state)
    return model(tokens).logits


@torch.no_grad()
def mtp_logits(folder, tokens=TOKENS):
    """The MTP layer sees each state and the token after it, so the last position has none."""
    from transformers.modeling_layers import MtpModel  # which the oldest transformers lacks

    model = load_strictly(folder)
    layers = model.config.num_hidden_layers
    prefix, tensors = f"model.layers.{layers}.", saved_tensors(Path(folder))
    # transformers loads an MTP layer only from a folder, and only under DeepSeek's names.
    renamed = {qwens: prefix + part for part, qwens in MTP_PARTS.items()}
    tensors = {renamed.get(k, k.replace("mtp.layers.0.", prefix)): v for k, v in tensors.items()}
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{layers}.*"]
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    with tempfile.TemporaryDirectory() as scratch:
        save_file(tensors, f"{scratch}/model.safetensors", {"format": "pt"})
        model.config.name_or_path = scratch
        drafter = MtpModel.from_pretrained(model)
    hidden = model.model(tokens, use_cache=False).last_hidden_state[:, :-1]
    positions = torch.arange(1, tokens.shape[1]).expand(len(tokens), -1)
    return model.lm_head(drafter.forward_layer(0, hidden, positions, None, input_ids=tokens[:, 1:]))


def reply(folder):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        load_strictly(folder),
    )
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


def saved_tensors(folder):
    """Every tensor of a Hugging Face folder, read by safetensors."""
    files = sorted(folder.glob("*.safetensors"))
    assert files
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        other = found[key]
        assert (other.dtype, other.shape) == (tensor.dtype, tensor.shape), key
        as_bytes = (t.detach().contiguous().reshape(-1).view(torch.uint8) for t in (other, tensor))
        assert torch.equal(*as_bytes), key
