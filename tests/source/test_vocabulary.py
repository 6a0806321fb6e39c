"""No trained embedding row is cut off: only proven padding is."""

import pytest
import torch

import ckptflow
from tests import models, support
from tests.support import as_trained, assert_same_model, config_of, edit_json, refusal

TOKENS = 1000  # 1,024 rows at TP 2
BOTH_PADDINGS = pytest.mark.parametrize("padding", ["mean", "zeros", "trained"])
STALE = {"vocab_size": TOKENS - 4, "tokenizer_type": "HuggingFaceTokenizer"}


@pytest.fixture
def hf(tmp_path):
    models.decoder("llama", vocab_size=TOKENS, num_hidden_layers=1).save_pretrained(tmp_path / "hf")
    return tmp_path / "hf"


def assert_keeps_every_token(folder, hf):
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        assert torch.equal(
            models.saved_tensors(folder)[key][:TOKENS], models.saved_tensors(hf)[key]
        )


@BOTH_PADDINGS
def test_the_summary_says_how_many_rows_went(hf, tmp_path, padding):
    source = as_trained(hf, tmp_path / "run", padding)
    done = ckptflow.convert(source, tmp_path / "out", model={"vocab_size": TOKENS})
    assert_same_model(done.path, hf)
    assert "Trimmed 24 rows of padding, to the vocabulary of 1,000" in str(done.manifest["notes"])


@BOTH_PADDINGS
@pytest.mark.parametrize("stale", ["args", "config", "model", "base"])
def test_added_tokens_outweigh_the_size_from_before_them(hf, tmp_path, padding, stale):
    source = as_trained(hf, tmp_path / "run", padding, **STALE if stale == "args" else {})
    tokenizer = models.save_tokenizer(tmp_path / "tokenizer", TOKENS)
    before = support.with_config(hf, tmp_path / "before")
    edit_json(before / "config.json", vocab_size=TOKENS - 4)
    if stale == "config":
        (before / "config.json").rename(tokenizer / "config.json")
    told = {"model": {"model": {"vocab_size": TOKENS - 4}}, "base": {"base": before}}.get(stale, {})
    assert_same_model(
        ckptflow.convert(source, tmp_path / "out", tokenizer=tokenizer, **told).path, hf
    )


def test_tokens_that_only_the_tokenizers_config_lists_count_too(hf, tmp_path):
    source = as_trained(hf, tmp_path / "run", "trained")
    tokenizer = models.save_tokenizer(tmp_path / "tokenizer", TOKENS - 2)
    added = {str(TOKENS - 2): {"content": "<tool>"}}
    edit_json(tokenizer / "tokenizer_config.json", added_tokens_decoder=added, pad_token="<new>")
    assert_same_model(ckptflow.convert(source, tmp_path / "out", tokenizer=tokenizer).path, hf)


@pytest.mark.parametrize(("padding", "rows"), [("zeros", TOKENS), ("trained", 1024)])
def test_a_size_that_may_be_stale_cuts_nothing_without_a_tokenizer(hf, tmp_path, padding, rows):
    done = ckptflow.convert(as_trained(hf, tmp_path / "run", padding, **STALE), tmp_path / "out")
    assert_keeps_every_token(done.path, hf)
    assert config_of(done.path)["vocab_size"] == rows
    assert f"Kept {rows - 996} embedding rows beyond" in str(done.manifest["warnings"])


@BOTH_PADDINGS
def test_a_mistyped_size_and_a_wrong_tokenizer_are_refused(hf, tmp_path, padding):
    source = as_trained(hf, tmp_path / "run", padding)
    typo = {"vocab_size": 100}
    assert "would cut them off" in refusal(source, tmp_path, model=typo, verify="logits")
    right = models.save_tokenizer(tmp_path / "right", TOKENS)
    assert "would cut them off" in refusal(source, tmp_path, model=typo, tokenizer=right)
    wrong = models.save_tokenizer(tmp_path / "wrong", 300)
    assert "the tokenizer gives a vocabulary of 300" in refusal(source, tmp_path, tokenizer=wrong)
    done = ckptflow.convert(source, tmp_path / "out", tokenizer=wrong, base=hf)
    assert_same_model(done.path, hf)
    assert "may be another model's" in str(done.manifest["warnings"])


def test_rows_that_the_padding_rule_does_not_explain_stay(hf, tmp_path):
    """As Qwen's, whose published embedding is longer than its tokenizer."""
    source = as_trained(hf, tmp_path / "run", "trained", make_vocab_size_divisible_by=8)
    tokenizer = models.save_tokenizer(tmp_path / "tokenizer", 950)
    done = ckptflow.convert(source, tmp_path / "out", tokenizer=tokenizer)
    assert config_of(done.path)["vocab_size"] == 1024
    assert "the padding rule does not explain them" in str(done.manifest["warnings"])


def test_padding_that_repeats_the_last_row(hf, tmp_path):
    """As NVIDIA's converter pads."""

    def repeat(state):
        for key in ("embedding.word_embeddings.weight", "output_layer.weight"):
            state["model"][key][TOKENS:] = state["model"][key][TOKENS - 1]

    source = as_trained(hf, tmp_path / "run", tp=1, **STALE)
    support.edit_ranks(source, repeat)
    assert_same_model(ckptflow.convert(source, tmp_path / "out").path, hf)


@BOTH_PADDINGS
def test_diff_does_not_call_a_cut_model_the_same(hf, tmp_path, padding):
    source = as_trained(hf, tmp_path / "run", padding)
    assert ckptflow.diff(source, hf).same
    cut = {"model.embed_tokens.weight", "lm_head.weight"}
    support.edit_weights(hf / support.WEIGHTS, lambda w: w.update({k: w[k][:100] for k in cut}))
    edit_json(hf / "config.json", vocab_size=100)
    assert {each.name for each in ckptflow.diff(source, hf).tensors} == {"embed", "head"}
    with pytest.raises(ckptflow.CkptflowError, match="would cut them off"):
        ckptflow.diff(source, hf, model={"vocab_size": 100})


def test_our_own_padding_goes_even_if_the_tokenizer_was_too_large(hf, tmp_path):
    models.save_tokenizer(hf, TOKENS + 2)
    assert_same_model(support.convert(hf, tmp_path, "megatron", "hf", tp=2), hf)


def test_the_runs_own_tokenizer_outranks_the_bases(hf, tmp_path):
    own = models.save_tokenizer(tmp_path / "own", TOKENS)
    source = as_trained(hf, tmp_path / "run", "trained", tokenizer_model=str(own))
    base = models.save_tokenizer(support.with_config(hf, tmp_path / "base"), TOKENS - 4)
    edit_json(base / "config.json", vocab_size=TOKENS - 4)
    assert_same_model(ckptflow.convert(source, tmp_path / "out", base=base).path, hf)


@pytest.mark.parametrize("file", ["qwen.tiktoken", "vocab.txt"])
def test_a_tokenizer_that_cannot_be_counted_proves_nothing(hf, tmp_path, file):
    source = as_trained(hf, tmp_path / "run", "trained")
    tokenizer = support.with_config(hf, tmp_path / "tokenizer")
    edit_json(tokenizer / "config.json", vocab_size=TOKENS - 4)
    (tokenizer / file).write_text("IQ== 0\n")
    out = ckptflow.convert(source, tmp_path / "out", tokenizer=tokenizer).path
    assert config_of(out)["vocab_size"] == 1024


def test_infinity_in_a_tokenizers_config(hf, tmp_path):
    source = as_trained(hf, tmp_path / "run", "trained")
    tokenizer = models.save_tokenizer(tmp_path / "tokenizer", TOKENS)
    edit_json(tokenizer / "tokenizer_config.json", model_max_length=float("inf"))
    assert_same_model(ckptflow.convert(source, tmp_path / "out", tokenizer=tokenizer).path, hf)
