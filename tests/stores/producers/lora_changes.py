"""Saves adapters that differ in one field of LoraConfig, and what peft computes from each."""

import copy
import dataclasses
import json
import shutil
import typing

import peft
import torch
import transformers

from tests import models
from tests.stores.producers.lora_fields import ABSENT, MODELS, compute_logits, list_changes


def _save_adapter(base, folder, settings):
    """Return the logits of the adapter as it was trained."""
    torch.manual_seed(0)
    usual = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]}
    config = peft.LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(usual | settings))
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return compute_logits(model)


def _edit_adapter(original, folder, field, value):
    path = shutil.copytree(original, folder) / "adapter_config.json"
    config = json.loads(path.read_text()) | {field: value}
    path.write_text(json.dumps({key: each for key, each in config.items() if each != ABSENT}))


def _load_logits(base, folder):
    return compute_logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder))


def _attempt(function, *arguments):
    """Return None for what peft refuses, which it does with errors of every class."""
    try:
        return function(*arguments)
    except Exception:
        return None


def save_changes(out, start):
    """Save ``base``, ``ckpt/N`` for each change, and a list of trained and loaded logits."""
    model_type, sizes = MODELS[start.model]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes))
    models.randomise(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(
        out / "base"
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(out / "base")
    unchanged, results = _save_adapter(base, out / "start", start.settings), []
    for number, (how, field, value) in enumerate(list_changes(start)):
        folder, trained = out / "ckpt" / str(number), unchanged
        if how == "edited":
            _edit_adapter(out / "start", folder, field, value)
        else:
            trained = _attempt(_save_adapter, base, folder, start.settings | {field: value})
        results.append((trained, None if trained is None else _attempt(_load_logits, base, folder)))
    torch.save(results, out / "logits.pt")
    hint = typing.get_type_hints(peft.LoraConfig)["init_lora_weights"]
    declared = {
        "fields": [field.name for field in dataclasses.fields(peft.LoraConfig)],
        "initialisations": [
            name for kind in typing.get_args(hint) for name in typing.get_args(kind)
        ],
        "default_targets": peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING,
    }
    (out / "peft.json").write_text(json.dumps(declared))
