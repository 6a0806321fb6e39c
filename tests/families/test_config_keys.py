"""Whatever a key of config.json is set to, the converted model computes what transformers does.

A Hugging Face output keeps every key, so that alone would prove little. Each model also goes
through Megatron's layout and comes back without the config that it started with.
"""

import copy
import json
import re
import shutil

import pytest
import torch
import transformers

import ckptflow
from ckptflow.families.registry import FAMILIES
from ckptflow.layouts import hf
from ckptflow.output.outline import describe_output
from ckptflow.output.settings import make_target
from tests import models, support
from tests.families.config_changes import changed_configs
from tests.layouts import clip_model

pytestmark = pytest.mark.families

MODEL_OF = {
    "llama": "llama_yarn",
    "qwen2": "qwen2_windows",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "mimo": "mimo_mtp",
    "glm_moe_dsa": "glm5_shared",
    "nemotron_h": "nemotron_3",
}
# transformers has no config class for it, and that of its stand-in has other defaults.
WITH_A_CONFIG_CLASS = [name for name in FAMILIES if name != "bailing_moe_v2"]
# Far apart, so that RoPE scaling matters, and more of them than a window holds.
INPUTS = {"position_ids": torch.arange(24)[None] * 5, "attention_mask": torch.ones(2, 24)}


def _decode_infinity(mapping):
    return float(mapping["__float__"]) if "__float__" in mapping else mapping


class Reference:
    """One set of weights in transformers, under any config."""

    def __init__(self, folder):
        model = models.load_strictly(folder)
        self.model_class, self.weights = type(model), model.state_dict()
        self.config_class = type(model.config)  # Sarvam has its own, and another family's model
        self.stored = set(self.weights) - set(model.all_tied_weights_keys)

    @torch.no_grad()
    def logits(self, config):
        """None if transformers cannot build that model, fill it from the files or run it."""
        try:
            decoded = json.loads(json.dumps(config), object_hook=_decode_infinity)
            parsed = self.config_class.from_dict(decoded)
            parsed._attn_implementation = "eager"
            with transformers.initialization.no_init_weights():
                model = self.model_class(parsed).eval()
            model.tie_weights()
            stored = {key: self.weights[key] for key in self.stored}
            missing, unexpected = model.load_state_dict(stored, strict=False)
            ignored = getattr(model.base_model, "_keys_to_ignore_on_load_unexpected", None) or ()
            unexpected = [key for key in unexpected if not any(re.search(i, key) for i in ignored)]
            if unexpected or set(missing) - set(model.all_tied_weights_keys):
                return None
            return model(models.TOKENS, **INPUTS, use_cache=False, return_dict=True).logits
        except Exception:
            return None


def described(folder, target):
    return describe_output(support.read(folder)[1].description, make_target(target))


def config_on_the_way_back(folder):
    """Return the config that comes back when the source's own has been lost on the way."""
    support.edit_json(folder / "ckptflow.json", hf_config={}, whole_config={})
    config = hf.output_config(described(folder, "hf"))
    shutil.rmtree(folder)
    return config


def agree(found, expected):
    return found is not None and torch.allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", WITH_A_CONFIG_CLASS)
def test_each_key_is_converted_or_refused(hf_model, tmp_path, model_type):
    source = shutil.copytree(hf_model(MODEL_OF.get(model_type, model_type)), tmp_path / "source")
    reference, saved = Reference(source), support.config_of(source)
    logits_by_architecture, faults, effective = {}, [], 0
    original, middle = reference.logits(saved), tmp_path / "megatron"
    for change, config in changed_configs(reference.config_class, saved):
        if effective and not support.is_drawn(model_type, change):
            continue
        (source / "config.json").write_text(json.dumps(config))
        try:
            arch = described(source, "megatron_dist").arch
            if arch not in logits_by_architecture:
                ckptflow.convert(source, middle, "megatron_dist", verify="none", overwrite=True)
        except ckptflow.CkptflowError:
            continue
        expected = reference.logits(config)
        if arch not in logits_by_architecture:
            logits_by_architecture[arch] = reference.logits(config_on_the_way_back(middle))
            patched = hf.output_config(described(source, "hf"))
            if expected is not None and not agree(reference.logits(patched), expected):
                faults.append(f"{change}: to hf")
        if expected is None:  # transformers cannot run the source, so nothing may be made of it
            expected = original
        if not agree(logits_by_architecture[arch], expected):
            faults.append(f"{change}: through Megatron")
        effective += not agree(original, expected)
    assert not faults, "\n".join(faults)
    assert effective, "no accepted change mattered, so nothing was compared"


@torch.no_grad()
def clip_logits(config, weights):
    """None if transformers cannot run that model, or if no text can contain its end token."""
    try:
        parsed = transformers.CLIPConfig.from_dict(copy.deepcopy(config))
        if parsed.text_config.eos_token_id >= parsed.text_config.vocab_size:
            return None
        model = transformers.CLIPModel(parsed).eval()
        model.load_state_dict(weights)
        margin = parsed.vision_config.image_size - clip_model.IMAGES.shape[-1]
        images = torch.nn.functional.pad(clip_model.IMAGES, (0, margin, 0, margin))
        return model(clip_model.TEXTS, images, return_dict=True).logits_per_image
    except Exception:
        return None


@pytest.mark.parametrize("encoder", ["text_config", "vision_config"])
def test_each_key_of_clip_is_converted_or_refused(tmp_path, encoder):
    torch.save(clip_model.build().state_dict(), tmp_path / "clip.pt")
    heads = {"num_heads": clip_model.HEADS, "text_num_heads": clip_model.TEXT_HEADS}
    source = support.as_foreign(support.convert(tmp_path / "clip.pt", tmp_path, "hf", model=heads))
    saved, weights = support.config_of(source), models.saved_tensors(source)
    original, middle, faults = clip_logits(saved, weights), tmp_path / "open_clip", []
    config_class = transformers.CLIPConfig.sub_configs[encoder]
    for change, own in changed_configs(config_class, saved[encoder]):
        (source / "config.json").write_text(json.dumps(config := saved | {encoder: own}))
        try:
            done = ckptflow.convert(source, middle, "openai_clip", verify="none")
        except ckptflow.CkptflowError:
            continue
        if "eos_token_id" in change and "pool" in str(done.manifest["warnings"]):
            shutil.rmtree(middle)  # OpenAI's code has one way to pool, as the warning says
            continue
        expected = clip_logits(config, weights)
        found = clip_logits(config_on_the_way_back(middle), weights)
        if not agree(found, original if expected is None else expected):
            faults.append(change)
    assert not faults, "\n".join(faults)
