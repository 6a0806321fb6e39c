"""The rows that pad a vocabulary for Megatron."""

import pytest
import torch

import ckptflow
from ckptflow.tensors.stream import Reader
from tests import models, support

MATRICES = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "output_layer.weight": "lm_head.weight",
}


def joined(folder, key):
    ranks = sorted(folder.glob("release/*/*.pt"))
    return torch.cat([support.load(path)["model"][key] for path in ranks])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("tokens", [116, 511, 700])
def test_padding_is_the_mean_of_the_last_rows(tokens, dtype, tmp_path):
    source = models.save("llama", tmp_path / "in", vocab_size=tokens, num_hidden_layers=1)
    output = support.convert(source, tmp_path, "megatron", tp=4, dtype=dtype)
    for key, name in MATRICES.items():
        real = models.saved_tensors(source)[name].to(getattr(torch, dtype))
        padding = joined(output, key)[tokens:]
        mean = real[-256:].double().mean(0).to(real.dtype)
        torch.testing.assert_close(padding, mean.expand(-tokens % 512, -1))
    assert ckptflow.verify(output)


def test_padding_cannot_outweigh_tokens_whose_logits_are_all_negative(llama, tmp_path):
    support.edit_weights(llama / support.WEIGHTS, lambda held: held["lm_head.weight"].sub_(1))
    head = joined(support.convert(llama, tmp_path, "megatron"), "output_layer.weight")
    probabilities = (head @ torch.ones(96)).softmax(0)
    assert probabilities[116:].sum() <= 12 / 128


@pytest.mark.parametrize("tokens", [300, 383])
def test_padding_is_recognised_with_no_record_of_the_vocabulary(tokens, tmp_path):
    source = models.save("llama", tmp_path / "in", vocab_size=tokens, num_hidden_layers=1)
    run = support.as_trained(source, tmp_path / "run", tp=1)
    tokenizer = models.save_tokenizer(tmp_path / "tokenizer", tokens - 9)
    back = support.convert(run, tmp_path, "hf", tokenizer=tokenizer)
    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(source))


def test_zeros_that_megatron_adds_after_the_mean_rows_are_padding_too(hf_model, tmp_path):
    run = support.as_trained(hf_model(), tmp_path / "run", tp=2)
    second_rank = run / support.RANK.format("01")
    support.edit_weights(second_rank, lambda held: [held["model"][k].zero_() for k in MATRICES])
    back = support.convert(run, tmp_path, "hf", base=hf_model())
    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(hf_model()))


@pytest.mark.parametrize("layout", ["hf", "hf_bin"])
def test_the_embedding_is_not_read_again(layout, tmp_path, monkeypatch):
    model_settings = support.DECODER | {"vocab_size": 50_001}
    source = support.write_sample(tmp_path / "in", model_settings, layout)
    read, read_some = [], Reader._read_some

    def counted(self, tensor, memory, offset):
        done = read_some(self, tensor, memory, offset)
        read.append(done if tensor.path.startswith(str(source)) else 0)
        return done

    monkeypatch.setattr(Reader, "_read_some", counted)
    support.convert(source, tmp_path, "megatron", tp=2)
    size = sum(path.stat().st_size for path in source.iterdir())
    assert 0.95 * size < sum(read) < 1.02 * size
