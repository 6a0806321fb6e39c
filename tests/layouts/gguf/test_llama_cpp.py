"""The real llama.cpp computes what transformers does, on the same token ids."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from llama_models.llama3 import tokenizer as llama3
from tokenizers import Tokenizer

import ckptflow
from ckptflow.containers import gguf
from ckptflow.layouts.gguf import Gguf
from ckptflow.storage import Place
from tests import model_configs, models, support
from tests.layouts.gguf import judge
from tests.layouts.gguf.small_tokenizers import KINDS, SMOL, model_with
from tests.layouts.gguf.test_attached_settings import add_modules, configure
from tests.source.test_tokenizers import TEXTS

pytestmark = pytest.mark.gguf
TOKENS = torch.randint(101, (200,), generator=torch.Generator().manual_seed(0))
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
YARN = {"rope_scaling": model_configs.YARN}
SHORT_LLAMA3 = {
    "rope_scaling": model_configs.LLAMA3_ROPE | {"original_max_position_embeddings": 64}
}
TIED, NORMALISED = {"tie_word_embeddings": True}, {"norm_topk_prob": True}
MODELS = [
    *((name, {}) for name in ("llama", "llama_mha", "llama3_tied", "llama_biases", "llama_yarn")),
    ("llama", LINEAR),
    ("llama", SHORT_LLAMA3),
    ("mistral", {"sliding_window": None}),
    ("mistral", {"sliding_window": 512}),
    *(("mixtral", changes) for changes in ({}, TIED, LINEAR, SHORT_LLAMA3)),
    *((name, changes) for name in ("qwen2", "qwen3") for changes in ({}, TIED, YARN, LINEAR)),
    *(("qwen3_moe", NORMALISED | changes) for changes in ({}, TIED, YARN)),
]


def distance(program, folder, source):
    expected = models.logits(source, TOKENS[None])[0]
    return (judge.logits(program, folder, TOKENS) - expected).abs().max().item()


@pytest.mark.parametrize(("name", "changes"), MODELS, ids=str)
def test_logits(program, tmp_path, name, changes):
    source = models.save(name, tmp_path / "in", **changes)
    out = ckptflow.convert(source, tmp_path / "out", "gguf", verify="logits").path
    print("distance", found := distance(program, out, source))
    assert found < 1e-4


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_the_other_rotary_order_is_seen(program, hf_model, tmp_path, monkeypatch, name):
    monkeypatch.setattr(Gguf, "rotary_order", lambda *_: "halves" if name == "llama" else "pairs")
    out = support.convert(hf_model(name), tmp_path, "gguf")
    assert distance(program, out, hf_model(name)) > 0.1
    assert "attention" in support.refusal(hf_model(name), tmp_path, "gguf", verify="logits")


@pytest.mark.parametrize(("dtype", "most"), [("float16", 0.05), ("bfloat16", 0.4)])
@pytest.mark.parametrize("name", ["llama_biases", "qwen3"])
def test_16_bits(program, hf_model, tmp_path, name, dtype, most):
    """llama.cpp rounds its activations to each matrix's type."""
    out = support.convert(hf_model(name), tmp_path, "gguf", dtype=dtype)
    assert distance(program, out, hf_model(name)) < most


def reference(kind, folder):
    if kind == "tiktoken":
        tokenizer = llama3.Tokenizer(folder / "tokenizer.model")
        return lambda text: tokenizer.encode(text, bos=True, eos=False, allowed_special="all")
    if (folder / "tokenizer.model").exists():
        processor = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        return lambda text: processor.encode(text, add_bos=True)
    return lambda text: Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize("kind", KINDS)
def test_token_ids(tmp_path, kind):
    source = model_with(kind, tmp_path / "in")
    out = support.convert(source, tmp_path, "gguf")
    texts = ["\n".join(TEXTS) + Path(json.decoder.__file__).read_text()]
    if not kind.startswith(("sentencepiece", "metaspace")):
        texts += ["  a<tool>b</s> c<|im_end|>\n<|endoftext|>d<|eot_id|> 12345"]
    elif kind == "sentencepiece as json":
        texts += ["  a</s>b </s> c"]
    for text in texts:
        assert judge.ids(out, text) == reference(kind, source)(text)


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_ids_follow_the_tokenizers_config(tmp_path, add_prefix_space):
    source = model_with("sentencepiece as json", tmp_path / "in")
    configure(source, legacy=True, add_prefix_space=add_prefix_space, add_eos_token=True)
    # transformers 5 ignores add_eos_token in a config, and applies it when it is set.
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    text = "import json</s>def loads"
    assert judge.ids(support.convert(source, tmp_path, "gguf"), text) == tokenizer.encode(text)


@pytest.mark.parametrize("mode", ["mean", "cls", "lasttoken"])
def test_embeddings(program, tmp_path, mode):
    source = models.save("qwen3", tmp_path / "in", num_hidden_layers=1)
    out = support.convert(add_modules(source, {"pooling_mode": mode}), tmp_path, "gguf")
    with torch.no_grad():
        states = models.load_strictly(source).model(TOKENS[None]).last_hidden_state[0]
    pooled = {"mean": states.mean(0), "cls": states[0], "lasttoken": states[-1]}[mode]
    torch.testing.assert_close(judge.embedding(program, out, TOKENS), pooled, atol=1e-4, rtol=0)


def assert_answers(file):
    question = (
        "-p",
        "What is the capital of France?",
        "--jinja",
        "--single-turn",
        "--no-display-prompt",
    )
    settings = ("--temp", "0", "-n", "200", "-t", "2", "-c", "512")
    reply = judge.run("llama-completion", "-m", file, *question, *settings)
    print(reply)
    assert "Paris" in reply and "[end of text]" in reply


def test_smollm2_from_megatron_is_quantised_answers_and_stops(tmp_path):
    there = ckptflow.convert(f"hf://{SMOL}", tmp_path / "megatron", "megatron", tp=3).path
    done = ckptflow.convert(there, tmp_path / "my model", "gguf")
    assert done.manifest["warnings"] == []
    assert ckptflow.diff(f"hf://{SMOL}", done.path).same
    judge.run("sh", "-c", *done.manifest["launch_flags"], cwd=tmp_path)
    assert_answers(tmp_path / "model-Q4_K_M.gguf")
    assert "is quantised" in support.refusal(tmp_path / "model-Q4_K_M.gguf", tmp_path)
    shutil.rmtree(tmp_path)


def test_a_file_that_llama_cpp_wrote_is_read(hf_model, tmp_path):
    source = support.convert(hf_model("llama3_tied"), tmp_path, "hf", dtype="float16")
    ours = ckptflow.convert(source, tmp_path / "ours", "gguf").path
    judge.run("llama-quantize", ours / "model.gguf", theirs := tmp_path / "theirs.gguf", "F32")
    back = ckptflow.convert(theirs, tmp_path / "back", dtype="float16").path
    support.assert_same_model(back, source)


def test_smollm2_in_q8_0_has_llama_quantizes_tensors_and_answers(tmp_path):
    there = ckptflow.convert(f"hf://{SMOL}", tmp_path / "megatron", "megatron", tp=3).path
    ours = ckptflow.convert(there, tmp_path / "ours", "gguf", quantize="q8_0").path / "model.gguf"
    floats = ckptflow.convert(there, tmp_path / "floats", "gguf").path / "model.gguf"
    judge.run("llama-quantize", floats, theirs := tmp_path / "theirs.gguf", "Q8_0")
    found, expected = (gguf.read(Place(path)).tensors for path in (ours, theirs))
    assert found.keys() == expected.keys()
    assert all(support.bytes_of(found[key]) == support.bytes_of(expected[key]) for key in found)
    assert ckptflow.diff(ours, theirs).same
    assert_answers(ours)
    shutil.rmtree(tmp_path)
