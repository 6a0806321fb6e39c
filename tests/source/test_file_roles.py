"""A file of tensors that was not read stops the conversion, or is named in the verdict."""

import json
import pickle
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import ckptflow
from ckptflow.report import words
from tests import models, support
from tests.source.computed_files import ADAPTER, adapter

VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 96), "v_head.summary.bias": torch.ones(1)}


def verdict_of(source, tmp_path, target="hf", **settings):
    output = ckptflow.convert(source, tmp_path / "out", target, overwrite=True, **settings).path
    return words.verdict(support.read_manifest(output))


def test_an_adapter_in_a_subfolder_is_not_taken_for_merged(hf_model, llama, tmp_path):
    adapter(hf_model(), llama / "lora_adapter")
    message = support.refusal(llama, tmp_path)
    assert f"lora_adapter/{ADAPTER} holds a LoRA adapter" in message
    assert "not read: lora_adapter/" in verdict_of(llama, tmp_path, ignore=["lora_adapter"])
    assert "adapter merged" in verdict_of(llama / "lora_adapter", tmp_path, base=hf_model())


def test_a_value_head_beside_an_adapter_is_not_taken_for_the_model(hf_model, tmp_path):
    folder = adapter(hf_model(), tmp_path / "ppo")
    torch.save(VALUE_HEAD, folder / "pytorch_model.bin")
    assert "pytorch_model.bin" in support.refusal(folder, tmp_path)
    verdict = verdict_of(folder, tmp_path, ignore=["pytorch_model.bin"])
    assert "adapter merged" in verdict
    assert verdict.endswith("not read: pytorch_model.bin")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("non_lora_trainables.bin", torch.save),
        ("value_head.safetensors", save_file),
        ("extras/head", save_file),
        ("notes.txt", torch.save),
        ("old.pt", lambda *args: torch.save(*args, _use_new_zipfile_serialization=False)),
    ],
)
@pytest.mark.parametrize("kind", ["adapter", "model"])
def test_tensors_under_any_name_stop_the_conversion(hf_model, llama, tmp_path, name, save, kind):
    folder = adapter(hf_model(), tmp_path / "lora") if kind == "adapter" else llama
    (folder / name).parent.mkdir(exist_ok=True)
    save(VALUE_HEAD, folder / name)
    message = support.refusal(folder, tmp_path)
    assert f"{name} holds v_head.summary." in message
    assert "source.ignore" in message
    assert verdict_of(folder, tmp_path, ignore=[name]).endswith(f"not read: {name}")


def test_the_base_of_an_adapter_is_accounted_for_too(llama, tmp_path):
    folder = adapter(llama, tmp_path / "lora")
    save_file(VALUE_HEAD, llama / "value_head.safetensors")
    assert "the base's value_head.safetensors" in support.refusal(folder, tmp_path)


def test_a_file_that_appears_later_is_not_called_up_to_date(llama, tmp_path):
    output = ckptflow.convert(llama, tmp_path / "out").path
    torch.save(VALUE_HEAD, llama / "head.pt")
    with pytest.raises(ckptflow.CkptflowError, match=r"head\.pt"):
        ckptflow.convert(llama, output)


def test_training_state_and_logs_leave_the_verdict_plain(llama, tmp_path):
    for name in ("optimizer.pt", "rng_state_0.pth", "scheduler.pt"):
        torch.save({"state": torch.ones(8)}, llama / name)
    (llama / "runs").mkdir()
    (llama / "runs/events.out.tfevents.1").write_bytes(b"\x18" * 64)
    (llama / "README.md").write_text("A model")
    assert verdict_of(llama, tmp_path).endswith("bit-identical to the source")
    assert support.read_manifest(tmp_path / "out").file_roles == {
        "README.md": "irrelevant",
        "config.json": "read",
        "generation_config.json": "copied",
        "model.safetensors": "read",
        "optimizer.pt": "irrelevant",
        "rng_state_0.pth": "irrelevant",
        "runs/": "irrelevant",
        "scheduler.pt": "irrelevant",
    }


def test_other_whole_weights_are_named_and_stop_nothing(hf_model, llama, tmp_path):
    torch.save(models.saved_tensors(llama), llama / "ema.pt")
    shutil.copy(adapter(hf_model(), tmp_path / "lora") / ADAPTER, llama)
    assert verdict_of(llama, tmp_path).endswith(f"not read: {ADAPTER}, ema.pt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("head.safetensors", b"version https://git-lfs.github.com/spec/v1\n"),
        ("head.bin", b""),
        ("adapter.tar", b"adapter/"),
        ("head.pkl", pickle.dumps({"weight": torch.ones(4).numpy()})),
    ],
    ids=["pointer", "empty", "archive", "numpy"],
)
def test_a_file_whose_tensors_cannot_be_listed_is_named(llama, tmp_path, name, content):
    (llama / name).write_bytes(content)
    assert verdict_of(llama, tmp_path).endswith(f"not read: {name}")


def test_tensors_in_a_plain_pickle_stop_the_conversion(llama, tmp_path):
    (llama / "head.pkl").write_bytes(pickle.dumps(VALUE_HEAD))
    assert "head.pkl holds tensors" in support.refusal(llama, tmp_path)


def test_an_ema_copy_inside_the_file_is_named(hf_model, tmp_path):
    folder, weights = (
        support.with_config(hf_model(), tmp_path / "in"),
        models.saved_tensors(hf_model()),
    )
    state = {"model": weights, "ema": weights, "optimizer": weights, "loss": torch.ones(())}
    torch.save(state, folder / "pytorch_model.bin")
    assert verdict_of(folder, tmp_path).endswith("not read: ema in the checkpoint")


def test_a_shard_of_the_weights_cannot_be_ignored(hf_model, tmp_path):
    sharded = support.convert(hf_model(), tmp_path, "hf", shards=3)
    assert "a part of the weights" in support.refusal(sharded, tmp_path, ignore=["*00002-of*"])


@pytest.mark.parametrize("name", ["video_preprocessor_config.json", "preprocessor_config.json"])
def test_processor_configs_are_copied(hf_model, tmp_path, name):
    source = shutil.copytree(hf_model("qwen3_5_vision"), tmp_path / "in")
    (source / name).write_text('{"fps":  2}')
    assert (support.convert(source, tmp_path, "hf") / name).read_text() == '{"fps":  2}'


@pytest.fixture
def base(llama):
    support.edit_json(llama / "config.json", eos_token_id=7, pad_token_id=7)
    support.edit_json(llama / "generation_config.json", eos_token_id=7)
    return models.save_tokenizer(llama, pad_token="<end>")


@pytest.mark.parametrize("targets", [["hf"], ["megatron_dist", "hf"]])
def test_generation_stops_at_the_end_token_of_an_adapter(base, tmp_path, targets):
    folder = models.save_tokenizer(adapter(base, tmp_path / "lora"))
    support.edit_json(folder / "tokenizer_config.json", eos_token="w9")
    output = support.convert(folder, tmp_path, *targets)
    assert support.config_of(output)["eos_token_id"] == 9
    assert 9 in transformers.GenerationConfig.from_pretrained(output).eos_token_id


def test_the_template_of_an_adapter_outranks_that_of_its_base(base, tmp_path):
    (base / "chat_template.jinja").write_text("the base's")
    folder = adapter(base, tmp_path / "lora")
    config = json.loads((base / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "trained"}))
    output = support.convert(folder, tmp_path, "hf")
    assert transformers.AutoTokenizer.from_pretrained(output).chat_template == "trained"


def test_a_reward_adapter_scores_the_last_token_before_its_own_padding(base, tmp_path):
    settings = {"task_type": "SEQ_CLS", "modules_to_save": ["classifier", "score"]}
    folder = models.save_tokenizer(adapter(base, tmp_path / "lora", **settings), pad_token="w4")
    head = {"base_model.model.score.weight": torch.linspace(-1, 1, 96)[None]}
    support.edit_weights(folder / ADAPTER, lambda tensors: tensors.update(head))
    model = models.load_strictly(support.convert(folder, tmp_path, "hf"))
    alone, padded = (model(torch.tensor([ids])).logits for ids in ([1, 2, 3], [1, 2, 3, 4, 4]))
    torch.testing.assert_close(padded, alone)


def test_weights_that_remote_code_may_load_are_copied_and_named(llama, tmp_path):
    classes = {"AutoModelForCausalLM": "modeling_own.Own"}
    support.edit_json(llama / "config.json", model_type="own", auto_map=classes)
    (llama / "speech").mkdir()
    save_file(VALUE_HEAD, llama / "speech/head.safetensors")
    assert verdict_of(llama, tmp_path).endswith("not read: speech/head.safetensors (copied)")
    assert (tmp_path / "out/speech/head.safetensors").is_file()
