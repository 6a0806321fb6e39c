"""Hugging Face folders and bare state dicts, of known families and of none."""

import itertools
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ckptflow
from ckptflow import CkptflowError
from ckptflow.containers.base import Item
from ckptflow.layouts.checkpoint import Options
from ckptflow.layouts.hf.shards import divide
from tests import model_configs, models
from tests.layouts.common import load, names, read_json, write_json

FORMS = {"hf": ("model", ".safetensors", load_file), "hf_bin": ("pytorch_model", ".bin", load)}


def shards_of(folder, target):
    """Each file's tensors, once the file names and the index are found to be right."""
    stem, suffix, read = FORMS[target]
    files = {name: read(folder / name) for name in names(folder, f"*{suffix}")}
    if (count := len(files)) == 1:
        assert names(folder, f"{stem}*") == [stem + suffix]
        return list(files.values())
    assert list(files) == [f"{stem}-{n + 1:05d}-of-{count:05d}{suffix}" for n in range(count)]
    index = read_json(folder / f"{stem}{suffix}.index.json")
    assert index["weight_map"] == {key: name for name, held in files.items() for key in held}
    assert index["metadata"]["total_size"] == sum(map(size, files.values()))
    return list(files.values())


def size(tensors):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors.values()}.values())


def joined(shards):
    return {key: tensor for shard in shards for key, tensor in shard.items()}


@pytest.mark.parametrize("target", FORMS)
@pytest.mark.parametrize("count", [1, 2, 9, 38])
def test_exactly_n_shards_with_the_tied_head_stored_once(hf_model, tmp_path, target, count):
    source = hf_model("llama3_tied")
    out = ckptflow.convert(source, tmp_path / "out", target, shards=count).path
    shards = shards_of(out, target)
    assert len(shards) == count
    assert all(shards)
    assert "lm_head.weight" not in joined(shards)
    models.assert_same_tensors(joined(shards), models.saved_tensors(source))
    assert torch.equal(models.logits(out), models.logits(source))


def test_no_other_cut_has_a_smaller_largest_shard():
    draw = random.Random(0)
    for _ in range(300):
        sizes = [
            draw.choice([0, 1, 5, 20, 300]) * draw.randint(1, 3) for _ in range(draw.randint(1, 9))
        ]
        items = [
            (SimpleNamespace(key=i), Item((str(i),), "uint8", (n,))) for i, n in enumerate(sizes)
        ]
        count = draw.randint(1, len(sizes))
        groups = divide(items, Options(shards=count))
        assert len(groups) == count
        assert all(groups)
        assert list(itertools.chain(*groups)) == items
        best = min(
            max(sum(sizes[a:b]) for a, b in itertools.pairwise((0, *cuts, len(sizes))))
            for cuts in itertools.combinations(range(1, len(sizes)), count - 1)
        )
        assert max(sum(item.nbytes for _, item in group) for group in groups) == best


@pytest.mark.parametrize(("text", "limit"), [("50KB", 50_000), ("400KiB", 409_600)])
def test_only_a_lone_tensor_exceeds_max_shard_size(hf_model, tmp_path, text, limit):
    out = ckptflow.convert(hf_model(), tmp_path / "out", max_shard_size=text).path
    shards = shards_of(out, "hf")
    assert all(size(shard) <= limit or len(shard) == 1 for shard in shards)
    assert all(size(a) + size(b) > limit for a, b in itertools.pairwise(shards))
    models.assert_same_tensors(joined(shards), models.saved_tensors(hf_model()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shards": 0}, "1 or more"),
        ({"shards": 40}, "more than the model's 39 tensors"),
        ({"shards": 2, "max_shard_size": "1GB"}, "not both"),
    ],
)
def test_impossible_sharding_is_refused(hf_model, tmp_path, settings, message):
    with pytest.raises(CkptflowError, match=message):
        ckptflow.convert(hf_model(), tmp_path / "out", **settings)


@pytest.mark.parametrize("name", model_configs.DECODERS)
def test_each_decoder_keeps_its_tensors_and_logits(hf_model, tmp_path, name):
    ckptflow.convert(hf_model(name), tmp_path / "bin", "hf_bin", shards=3)
    (tmp_path / "bin/ckptflow.json").unlink()
    out = ckptflow.convert(tmp_path / "bin", tmp_path / "out").path
    models.assert_same_tensors(models.saved_tensors(out), models.saved_tensors(hf_model(name)))
    assert torch.equal(models.logits(out), models.logits(hf_model(name)))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_saved_fused_are_read(hf_model, tmp_path, name):
    models.decoder(name).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any("gate_up_proj" in key for key in models.saved_tensors(tmp_path / "fused"))
    out = ckptflow.convert(tmp_path / "fused", tmp_path / "out").path
    models.assert_same_tensors(models.saved_tensors(out), models.saved_tensors(hf_model(name)))


LINEAR = {"type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": model_configs.LLAMA3_ROPE | {"rope_theta": 7e4}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 7e4}, "rope_theta": 300.0},
        {"rope_theta": 7e4, "rope_scaling": model_configs.LLAMA3_ROPE},
        {"rope_theta": 7e4, "rope_scaling": None},
        {"rope_theta": 7e4, "rope_scaling": LINEAR},
        {},
    ],
)
def test_both_rope_spellings_mean_what_they_mean_to_transformers(hf_model, tmp_path, rope):
    source = shutil.copytree(hf_model("llama3_tied"), tmp_path / "source")
    config = read_json(source / "config.json")
    del config["rope_parameters"]
    write_json(source / "config.json", config | rope)
    out = ckptflow.convert(source, tmp_path / "out").path
    assert torch.equal(models.logits(out), models.logits(source))
    # transformers 4 passes over rope_parameters in silence.
    assert read_json(out / "config.json")["rope_theta"] == (7e4 if rope else 1e4)


def test_rope_spellings_that_transformers_reads_differently_are_not_guessed_at(hf_model, tmp_path):
    source = shutil.copytree(hf_model(), tmp_path / "source")
    write_json(source / "config.json", read_json(source / "config.json") | {"rope_scaling": LINEAR})
    with pytest.raises(CkptflowError, match=r"rope_scaling.*rope_parameters"):
        ckptflow.convert(source, tmp_path / "megatron", "megatron")
    out = ckptflow.convert(source, tmp_path / "out").path
    assert torch.equal(models.logits(out), models.logits(source))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("target", FORMS)
def test_a_bare_state_dict(tmp_path, target, zipped):
    matrix = torch.randn(6, 10)
    state = {
        "turned": matrix.T,
        "window": matrix[1:4, 2:7],
        "norm.module.weight": torch.randn(5).bfloat16(),
        "norm.weight": torch.randn(5).half(),
        "steps": torch.tensor(7),
        "mask": matrix > 0,
        "empty": torch.empty(0, 3),
    }
    torch.save(state, file := tmp_path / "weights.pt", _use_new_zipfile_serialization=zipped)
    out = ckptflow.convert(file, tmp_path / "out", target, shards=2).path
    models.assert_same_tensors(joined(shards_of(out, target)), state)
    assert not (out / "config.json").exists()
    out = ckptflow.convert(file, tmp_path / "cast", target, dtype="float16").path
    halved = {k: v.half() if v.is_floating_point() else v for k, v in state.items()}
    models.assert_same_tensors(joined(shards_of(out, target)), halved)


def tiny_bert():
    config = transformers.BertConfig(
        vocab_size=101, hidden_size=24, num_hidden_layers=2, num_attention_heads=3,
        intermediate_size=40, max_position_embeddings=32,
    )  # fmt: skip
    return transformers.BertForMaskedLM(config)


def tiny_t5():
    config = transformers.T5Config(
        vocab_size=101, d_model=24, d_kv=6, d_ff=40, num_layers=2, num_heads=3,
        decoder_start_token_id=0,
    )  # fmt: skip
    return transformers.T5ForConditionalGeneration(config)


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=101, n_embd=24, n_layer=2, n_head=3, n_positions=32)
    return transformers.GPT2LMHeadModel(config)


def save_as_bin(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder


@pytest.mark.parametrize("build", [tiny_bert, tiny_t5, tiny_gpt2])
def test_shared_storages_are_stored_once_and_come_back(tmp_path, build):
    model = models.randomise(build())
    source, state = save_as_bin(model, tmp_path / "source"), model.state_dict()
    safe = ckptflow.convert(source, tmp_path / "safe", shards=3)
    stored = joined(shards_of(safe.path, "hf"))
    assert len(stored) < len(state)
    assert size(stored) == size(state)
    assert any(min(state.keys() - stored.keys()) in note for note in safe.manifest["notes"])
    back = ckptflow.convert(safe.path, tmp_path / "back", "hf_bin", shards=2).path
    models.assert_same_tensors(joined(shards_of(back, "hf_bin")), state)
    with torch.no_grad():
        first, *others = (
            models.load_strictly(folder, type(model))(models.TOKENS, labels=models.TOKENS).logits
            for folder in (source, safe.path, back)
        )
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("target", ["megatron", "meta", "mindspore", "openai_clip", "codegeex"])
def test_an_unknown_model_is_told_its_targets(tmp_path, target):
    source = save_as_bin(tiny_t5(), tmp_path / "t5")
    message = r"'t5' is not known.*targets are: hf, hf_bin\. If .* set source\.treat_as "
    with pytest.raises(CkptflowError, match=message):
        ckptflow.convert(source, tmp_path / "out", target)
    assert names(tmp_path) == ["t5"]


def test_a_decoder_is_told_its_targets(hf_model, tmp_path):
    with pytest.raises(CkptflowError, match="it is a decoder") as refusal:
        ckptflow.convert(hf_model(), tmp_path / "out", "openai_clip")
    listed = str(refusal.value).partition("targets are: ")[2].rstrip(".").split(", ")
    assert {"hf", "meta", "megatron", "mindspore"} <= set(listed)
    for target in listed:
        assert ckptflow.diff(
            ckptflow.convert(hf_model(), tmp_path / target, target).path, hf_model()
        ).same
