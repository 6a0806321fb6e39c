"""Adapters that touch the vocabulary, a tie or the head, against the model as it was trained."""

import shutil

import pytest
import torch
import transformers

import ckptflow
from tests import models, support

pytestmark = pytest.mark.trainers
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 116}
LLAMA4 = {"head_dim": 16, "num_key_value_heads": 2, "num_local_experts": 2}
UNKNOWN = {
    "falcon": ("falcon", {"tie_word_embeddings": False}),
    "opt": ("opt", {"ffn_dim": 40, "word_embed_proj_dim": 32}),
    "llama4": ("llama4_text", LLAMA4 | {"intermediate_size": 24, "intermediate_size_mlp": 40}),
    "square": ("llama4_text", LLAMA4 | {"intermediate_size": 32, "intermediate_size_mlp": 40}),
}
Q, BOTH = {"target_modules": ["q_proj"]}, ["embed_tokens", "lm_head"]
FUSED, ADDED = {"target_modules": ["c_attn"]}, {"added_tokens": 4}
ENSURED, ROWS = {"ensure_weight_tying": True}, {"trainable_token_indices": [3, 51]}
SCORER = {"loader": "AutoModelForSequenceClassification", "task_type": "SEQ_CLS"}
STACK = {"target_modules": [], "target_parameters": ["experts.down_proj"]}


def saved(name, folder):
    """``name.bin`` is as transformers 4 left it: a tied head is stored, and the tie not stated."""
    name, old, _ = name.partition(".bin")
    if name in UNKNOWN:
        config = transformers.AutoConfig.for_model(UNKNOWN[name][0], **SMALL, **UNKNOWN[name][1])
        model = models.randomise(transformers.AutoModelForCausalLM.from_config(config))
        model.save_pretrained(folder)
    else:
        models.save(name, folder)
    if old:
        torch.save(models.load_strictly(folder).state_dict(), folder / "pytorch_model.bin")
        (folder / support.WEIGHTS).unlink()
        support.edit_json(folder / "config.json", drop=["tie_word_embeddings"])
    return folder


def assert_computes_as_trained(folder, run):
    tokens, expected = torch.load(run.hf / "logits.pt")
    with torch.no_grad():
        found = models.load_strictly(folder)(tokens).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        *(
            (name, Q | ADDED | {"modules_to_save": modules})
            for name in ("llama", "llama3_tied")
            for modules in (BOTH, BOTH[:1], BOTH[1:])
        ),
        ("llama3_tied", Q | ENSURED | {"modules_to_save": BOTH[:1]}),
        ("llama3_tied", Q | ENSURED | ADDED | {"modules_to_save": BOTH[1:]}),
        ("llama3_tied", ENSURED | {"target_modules": BOTH[:1]}),
        ("gpt2", ENSURED | {"target_modules": ["wte"]}),
        ("gpt2", ENSURED | ADDED | {"target_modules": ["wte"]}),
        ("gpt2", FUSED | ENSURED | {"modules_to_save": ["wte"]}),
        ("gpt2", FUSED | ENSURED | ADDED | {"modules_to_save": ["wte"]}),
        ("gpt2", FUSED | ENSURED | {"modules_to_save": ["lm_head"]}),
        ("gpt2", FUSED | SCORER),
        ("gpt2.bin", FUSED | ROWS),
        ("gemma3.bin", Q | ROWS),
        ("falcon", ADDED | {"target_modules": ["query_key_value"]}),
        ("llama4", STACK),
        ("deepseek_v3_mtp", {"target_modules": ["o_proj", "lm_head"]}),
        ("deepseek_v3_mtp", ADDED | {"target_modules": ["o_proj"]}),
    ],
    ids=str,
)
def test_the_merge_computes_what_was_trained(made, tmp_path, name, lora):
    base = saved(name, tmp_path / "base")
    run = made("lora-live", base=str(base), lora=lora)
    assert_computes_as_trained(ckptflow.convert(run.ckpt, tmp_path / "out").path, run)


def test_the_runs_own_config_may_lie_beside_a_resized_adapter(made, llama, tmp_path):
    run = made("lora-live", base=str(llama), lora=Q | ADDED)
    shutil.copy(run.hf / "config.json", run.ckpt)
    assert_computes_as_trained(ckptflow.convert(run.ckpt, tmp_path / "out").path, run)


@pytest.mark.parametrize(
    ("name", "lora", "named"),
    [
        ("opt.bin", Q | ROWS, "may tie"),
        ("square", STACK, "are square"),
        ("gemma3_vision", Q | SCORER, "adds score.weight to a Gemma3ForConditionalGeneration"),
    ],
    ids=str,
)
def test_what_the_files_cannot_settle_is_refused(made, tmp_path, name, lora, named):
    run = made("lora-live", base=str(saved(name, tmp_path / "base")), lora=lora)
    assert named in support.refusal(run.ckpt, tmp_path)
