"""Megatron loads its tokenizer from the output, where there is no config.json to help."""

import json

import pytest
import tokenizers
import transformers
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

import ckptflow
from ckptflow.families.registry import FAMILIES, VISION_FAMILIES
from ckptflow.layouts.megatron.tokenizer_config import CLASSES
from tests import models, support

TEXT, END = "abc cab", "<|endoftext|>"


def save_with_bare_tokenizer(name, folder, form, config):
    """As GPT-2 is published: no file of the tokenizer names its class or its end token."""
    models.save(name, folder)
    support.edit_json(folder / "config.json", eos_token_id=2)
    vocabulary = {token: id_ for id_, token in enumerate(["a", "b", END, "c", "Ġ", "ab"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    if form == "tokenizer.json":
        inner.save(str(folder / form))
    else:
        inner.model.save(str(folder))
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def describe(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(TEXT).input_ids, tokenizer.eos_token_id, len(tokenizer)


@pytest.mark.parametrize(
    ("name", "form", "config", "targets"),
    [
        ("gpt2", "tokenizer.json", {"model_max_length": 1024}, ["megatron"]),
        ("gpt2", "vocab.json", None, ["megatron_dist"]),
        ("qwen2", "vocab.json", {}, ["megatron", "megatron_dist"]),
        ("llama", "tokenizer.json", None, ["megatron"]),
        ("llama", "tokenizer.json", {}, ["meta", "megatron"]),
    ],
)
def test_the_output_has_a_tokenizer_with_an_end_token(name, form, config, targets, tmp_path):
    source = hf = save_with_bare_tokenizer(name, tmp_path / "hf", form, config)
    for target in targets:
        output = ckptflow.convert(source, tmp_path / target, target)
        source = output.path
    assert f"--tokenizer-model {output.path}" in output.manifest["launch_flags"]
    tokens, _, size = describe(hf)
    assert describe(output.path) == (tokens, 2, size)
    assert describe(ckptflow.convert(output.path, tmp_path / "back").path) == (tokens, 2, size)


def test_a_class_that_only_config_json_names_is_kept(tmp_path):
    hf = save_with_bare_tokenizer("llama", tmp_path / "hf", "vocab.json", {})
    support.edit_json(hf / "config.json", tokenizer_class="GPT2Tokenizer")
    assert describe(ckptflow.convert(hf, tmp_path / "out", "megatron").path) == describe(hf)


def test_a_complete_tokenizer_config_is_copied_as_it_is(llama, tmp_path):
    original = models.save_tokenizer(llama) / "tokenizer_config.json"
    output = ckptflow.convert(llama, tmp_path / "out", "megatron")
    assert (output.path / original.name).read_bytes() == original.read_bytes()


def test_the_classes_are_those_that_transformers_chooses():
    chosen = {name: TOKENIZER_MAPPING_NAMES.get(name) for name in FAMILIES | VISION_FAMILIES}
    generic = (None, "TokenizersBackend", "MistralCommonBackend")
    assert {name: kind for name, kind in chosen.items() if kind not in generic} == CLASSES
