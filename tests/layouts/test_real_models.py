"""Public models from the Hugging Face Hub."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

import ckptflow
from ckptflow.source import hub
from ckptflow.source.settings import Source
from tests import models
from tests.layouts.common import names


@pytest.fixture
def work(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def cached(name):
    return Path(hub.fetch(Source(path=name)).path)


def test_smollm2_through_megatron_and_meta_and_back(work):
    name = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    ckptflow.convert(name, work / "megatron", "megatron", tp=3)
    ckptflow.convert(work / "megatron", work / "meta", "meta", tp=3)
    back, original = ckptflow.convert(work / "meta", work / "hf").path, cached(name)
    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(original))
    for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (back / file).read_bytes() == (original / file).read_bytes()
    text = models.reply(back)
    assert "Paris" in text
    assert text == models.reply(original)


@pytest.mark.parametrize(
    ("name", "kind", "target", "pattern"),
    [
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "hf_bin", "pytorch_model-*.bin"),
        ("openai-community/gpt2", "AutoModelForCausalLM", "hf", "model-*.safetensors"),
    ],
)
def test_a_model_of_an_unsupported_architecture_is_resharded(work, name, kind, target, pattern):
    @torch.no_grad()
    def outputs(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = tokenizer("translate English to German: Good day.", return_tensors="pt").input_ids
        model = models.load_strictly(folder, getattr(transformers, kind))
        return model(input_ids=tokens, labels=tokens).logits

    out = ckptflow.convert(f"hf://{name}", work / "out", target, shards=4).path
    assert len(names(out, pattern)) == 4
    assert torch.equal(outputs(out), outputs(cached(f"hf://{name}")))
