"""Changes each field of peft's LoraConfig in turn: the output is peft's model, or is refused.

A field is changed in two ways: by editing adapter_config.json, and by creating the adapter with it.
"""

import json

import pytest
import torch
import transformers

import ckptflow
from ckptflow.adapters import settings as adapter_settings
from ckptflow.adapters.targets import DEFAULT_TARGETS
from tests.stores.producers import lora_fields
from tests.stores.producers.lora_fields import STARTS, VALUES

pytestmark = pytest.mark.trainers
# An adapter that peft created must convert, unless it has one of these.
VARIANTS = (
    "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication",
    "monteclora_config", "use_bdlora", "use_qalora", "velora_config",
)  # fmt: skip
ALTERED_BASE = ("olora", "pissa", "pissa_niter_2", "corda", "astra", "loftq", "lora_ga")


def agree(found, expected):
    return expected is not None and torch.allclose(found, expected, atol=2e-4, rtol=0)


def may_be_refused(how, field, value):
    if field == "init_lora_weights":
        return value in ALTERED_BASE
    if how == "edited":
        return field == "peft_type" or field not in adapter_settings._IGNORED_KEYS
    return field in (*VARIANTS, "lora_bias")  # the base has no bias to take a lora_bias


def test_every_field_and_initialisation_is_tried(made):
    declared = json.loads((made("lora-changes").ckpt.parent / "peft.json").read_text())
    assert set(declared["fields"]) == set(VALUES)
    named = {name.replace("[number of iters]", "2") for name in declared["initialisations"]}
    assert "pissa" in named
    assert named <= set(lora_fields.INITIALISATIONS)
    for model_type, targets in DEFAULT_TARGETS.items():
        assert list(targets) == declared["default_targets"][model_type]


@pytest.mark.parametrize("name", STARTS)
def test_a_changed_field_gives_pefts_logits_or_is_refused(made, tmp_path, name):
    run, changes = made("lora-changes", start=name), lora_fields.list_changes(STARTS[name])
    results = torch.load(run.ckpt.parent / "logits.pt")
    ckptflow.convert(run.ckpt.with_name("start"), tmp_path / "unchanged", base=run.base)
    faults, logits_by_output = [], {}
    for number, (change, (trained, loaded)) in enumerate(zip(changes, results, strict=True)):
        if trained is None:  # peft creates no such adapter
            continue
        try:
            out = ckptflow.convert(run.ckpt / str(number), tmp_path / str(number), base=run.base)
        except ckptflow.CkptflowError as error:
            if loaded is not None and not may_be_refused(*change):
                faults.append((change, str(error)))
            continue
        output = tuple((out.path / n).read_bytes() for n in ("config.json", "model.safetensors"))
        if output not in logits_by_output:
            model = transformers.AutoModelForCausalLM.from_pretrained(out.path)
            logits_by_output[output] = lora_fields.compute_logits(model)
        # Where peft cannot load the folder, only the model as it was trained is right.
        if not agree(logits_by_output[output], trained if loaded is None else loaded):
            faults.append((change, "other logits"))
    assert not faults
    assert logits_by_output
