"""Merging and decoding: what is refused, and that no byte depends on how the work is cut."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

import ckptflow
from ckptflow import CkptflowError
from ckptflow.tensors import blocking, computing, operations, stream
from ckptflow.tensors.stream import Reader
from tests import models, support
from tests.containers.test_mutations import ROUNDS, edits, header_positions, mutated
from tests.source import computed_files as files
from tests.source.computed_files import ADAPTER, ADAPTER_CONFIG, PREFIX
from tests.support import WEIGHTS, refusal

Q = "model.layers.1.self_attn.q_proj.weight"
KINDS = ("lora", "dora", "fp8", "int4", "mxfp4")


def written(kind, base, folder):
    if kind in ("lora", "dora"):
        return files.adapter(base, folder, use_dora=kind == "dora", rank_pattern={"v_proj": 2})
    return files.mxfp4(folder) if kind == "mxfp4" else getattr(files, kind)(base, folder)


@pytest.fixture
def adapter(llama, tmp_path):
    return files.adapter(llama, tmp_path / "adapter")


@pytest.mark.parametrize("kind", KINDS)
def test_the_bytes_do_not_depend_on_blocks_tiles_or_the_split(kind, llama, tmp_path, monkeypatch):
    source = written(kind, llama, tmp_path / "in")
    sums, fingerprints = set(), set()
    for number, (block, tile) in enumerate([(1 << 20, 1 << 17), (700, 1), (5000, 900)]):
        for module in (blocking, stream):
            monkeypatch.setattr(module, "BLOCK_BYTES", block)
        monkeypatch.setattr(blocking, "_TRANSPOSED_BLOCK_BYTES", block)
        monkeypatch.setattr(computing, "_TILE", tile)
        for target, split in (("hf", {}), ("megatron", {"tp": 2})):
            out = tmp_path / f"{number}{target}"
            done = ckptflow.convert(source, out, target, dequantize=True, dtype="float32", **split)
            fingerprints.add(done.manifest["verification"]["output_fingerprint"])
        sums.add((tmp_path / f"{number}hf/SHA256SUMS").read_text())
    assert len(sums) == len(fingerprints) == 1


@pytest.fixture(scope="module")
def computed_tensors(hf_model, tmp_path_factory):
    found = []
    for kind in KINDS:
        folder = written(kind, hf_model(), tmp_path_factory.mktemp(kind) / "in")
        tensors = ckptflow.open_checkpoint(folder, dequantize=True)._tensors
        found += [t for t in tensors.values() if "Computed" in repr(t)][:2]
    return found


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.data())
def test_any_view_of_a_computed_matrix_equals_that_view_of_the_whole(computed_tensors, data):
    recipe = computed_tensors[data.draw(st.integers(0, len(computed_tensors) - 1))]
    with Reader() as reader:
        expected = reader.read(recipe)
        for operation in data.draw(st.lists(st.sampled_from("nnets"), max_size=5)):
            start = data.draw(st.integers(0, len(expected) - 1))
            if operation == "n":
                stop = data.draw(st.integers(start + 1, len(expected)))
                recipe, expected = operations.narrow(recipe, 0, start, stop), expected[start:stop]
            elif operation == "e":
                recipe, expected = operations.every(recipe, 3, start), expected[start::3]
            elif operation == "t" and expected.ndim == 2:
                recipe, expected = operations.transpose(recipe), expected.T
            elif operation == "s" and expected.ndim == 2:
                recipe, expected = operations.select(recipe, start), expected[start]
        assert (reader.read(recipe) == expected).all()


def test_a_product_is_the_same_in_any_order_of_adding(llama, tmp_path):
    source = files.adapter(llama, tmp_path / "adapter", rank=200)
    before, order = support.fingerprint(source), torch.randperm(200)

    def shuffle(factors):
        factors.update({k: t[order] if "lora_A" in k else t[:, order] for k, t in factors.items()})

    support.edit_weights(source / ADAPTER, shuffle)
    assert support.fingerprint(source) == before
    left, right = (
        models.saved_tensors(source)[f"{PREFIX}self_attn.q_proj.lora_{n}.weight"] for n in "BA"
    )
    expected = models.saved_tensors(llama)[Q].double() + 6 / 200 * left.double() @ right.double()
    found = ckptflow.open_checkpoint(source).tensor("layers.1.q")
    torch.testing.assert_close(found.double(), expected, atol=1e-7, rtol=0)


def test_a_merge_is_rounded_once_to_the_targets_dtype(llama, adapter, tmp_path):
    support.edit_weights(
        llama / WEIGHTS, lambda t: t.update({k: v.bfloat16() for k, v in t.items()})
    )
    narrow, wide = (
        models.saved_tensors(ckptflow.convert(adapter, tmp_path / dtype, dtype=dtype).path)[Q]
        for dtype in ("keep", "float32")
    )
    assert torch.equal(narrow, wide.bfloat16())
    assert not torch.equal(narrow.float(), wide)


def test_another_alpha_base_or_cell_is_another_conversion(llama, adapter, tmp_path):
    quantised = files.fp8(llama, tmp_path / "fp8")
    other_cell = {"quant_method": "fp8", "weight_block_size": [39, 64]}
    changes = [
        (adapter, lambda: support.edit_json(adapter / ADAPTER_CONFIG, lora_alpha=7)),
        (adapter, lambda: support.edit_weights(llama / WEIGHTS, lambda t: t[Q].add_(1))),
        (
            quantised,
            lambda: support.edit_json(quantised / "config.json", quantization_config=other_cell),
        ),
    ]
    for number, (source, change) in enumerate(changes):
        ckptflow.convert(source, tmp_path / str(number), dequantize=True)
        assert ckptflow.convert(source, tmp_path / str(number), dequantize=True).up_to_date
        change()
        with pytest.raises(CkptflowError, match="different conversion"):
            ckptflow.convert(source, tmp_path / str(number), dequantize=True)


def test_the_base_is_never_written_to(llama, adapter):
    for output in (llama, llama / "merged"):
        with pytest.raises(CkptflowError, match="never written to"):
            ckptflow.convert(adapter, output, overwrite=True)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"use_qalora": True}, "use_qalora"),
        ({"some_new_variant": True}, "some_new_variant"),
        ({"use_dora": True}, "use_dora=True"),
        ({"r": 8}, "a rank of 8"),
        ({"rank_pattern": {"(": 4}}, "cannot be used"),
        ({"alpha_pattern": {r"(.|.|\w)*\d\d\d": 4}}, "too long"),
        ({"alpha_pattern": {"(a{9999}){9999}": 4}}, "too long"),
        ({"base_model_name_or_path": "/gone/model"}, "Set source.base"),
    ],
)
def test_adapters_that_are_refused_by_name(adapter, tmp_path, keys, named):
    support.edit_json(adapter / ADAPTER_CONFIG, **keys)
    assert named in refusal(adapter, tmp_path)


def moved(old, new):
    return lambda t: t.update({k.replace(old, new): t.pop(k) for k in list(t) if old in k})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (moved("layers.1.", "layers.9."), "layers.9"),
        (lambda t: t.pop(f"{PREFIX}mlp.up_proj.lora_B.weight"), "no whole update"),
        (lambda t: t.update({f"{PREFIX}mlp.extra.weight": torch.ones(2)}), "mlp.extra.weight"),
        (lambda t: t.update({f"{PREFIX}input_layernorm.weight": torch.ones(2)}), "the base's [96]"),
        (moved("mlp.up_proj", "self_attn.k_proj"), "does not fit"),
        (lambda t: t[f"{PREFIX}mlp.up_proj.lora_B.weight"][0].fill_(torch.nan), "NaN"),
    ],
)
def test_an_adapter_tensor_that_matches_nothing(adapter, tmp_path, change, named):
    support.edit_weights(adapter / ADAPTER, change)
    with pytest.raises(CkptflowError) as caught:
        ckptflow.convert(adapter, tmp_path / "out")
    assert named in str(caught.value)
    assert not (tmp_path / "out").exists()


def test_a_base_in_another_layout_is_refused(llama, adapter, tmp_path):
    assert "target=hf" in refusal(adapter, tmp_path, base=support.convert(llama, tmp_path, "meta"))


def test_a_reward_model_from_a_base_that_predicts_tokens(llama, adapter, tmp_path):
    merged = support.convert(adapter, tmp_path, "hf")
    score = torch.randn(1, 96)
    support.edit_weights(
        adapter / ADAPTER, lambda t: t.update({"base_model.model.score.weight": score})
    )
    support.edit_json(adapter / ADAPTER_CONFIG, task_type="SEQ_CLS", modules_to_save=["score"])
    out = ckptflow.convert(adapter, tmp_path / "reward").path
    with torch.no_grad():
        expected = models.load_strictly(merged).model(models.TOKENS).last_hidden_state @ score.T
    torch.testing.assert_close(models.logits(out), expected)


def test_an_adapter_of_a_vision_model_keeps_the_tower(hf_model, llama, tmp_path):
    base = hf_model("gemma3_vision")
    source = files.adapter(models.save("gemma3", tmp_path / "text"), tmp_path / "adapter")
    support.edit_weights(source / ADAPTER, moved(".layers.", ".language_model.layers."))
    out = ckptflow.convert(source, tmp_path / "out", base=base, verify="logits").path
    assert models.saved_tensors(out).keys() == models.saved_tensors(base).keys()
    assert len(ckptflow.diff(out, base).tensors) == len(files.MODULES)
    models.load_strictly(out)


def test_an_adapter_on_a_quantised_base(llama, adapter, tmp_path):
    quantised = files.fp8(llama, tmp_path / "fp8")
    assert "source.dequantize=true" in refusal(adapter, tmp_path, base=quantised)
    decoded = ckptflow.convert(quantised, tmp_path / "decoded", dequantize=True).path
    at_once = ckptflow.convert(adapter, tmp_path / "at once", base=quantised, dequantize=True).path
    assert ckptflow.diff(at_once, adapter, base=decoded).same


def test_ragged_cells_and_scales_that_are_exponents(llama, tmp_path):
    source = files.fp8(llama, tmp_path / "in")

    def as_exponents(tensors):
        scales = tensors[f"{Q}_scale_inv"]
        tensors[f"{Q}_scale_inv"] = (torch.arange(scales.numel()).view(scales.shape) + 118).byte()

    support.edit_weights(source / WEIGHTS, as_exponents)
    stored = models.saved_tensors(source)
    scales = torch.kron(2.0 ** (stored[f"{Q}_scale_inv"] - 127.0), torch.ones(40, 64))[:96, :96]
    found = ckptflow.open_checkpoint(source, dequantize=True).tensor("layers.1.q")
    assert torch.equal(found, (stored[Q].float() * scales).bfloat16())


@pytest.mark.parametrize(
    ("kind", "keys", "change", "named"),
    [
        ("fp8", {"quant_method": "awq"}, None, "quant_method=awq"),
        ("fp8", {"weight_block_size": [128, 128]}, None, "fit none"),
        ("fp8", {}, lambda t: t.pop(f"{Q}_scale_inv"), "weight_scale_inv is missing"),
        (
            "fp8",
            {},
            lambda t: t.update({Q.replace("weight", "input_scale"): torch.ones(1)}),
            "input_s",
        ),
        ("fp8", {}, lambda t: t.update({Q: t[Q].bfloat16()}), "weight_scale_inv"),
        ("int4", {"transform_config": {"u": 1}}, None, "transform_config"),
        ("int4", {"sparsity_config": {"format": "sparse-24"}}, None, "sparsity_config"),
        (
            "int4",
            {"config_groups": {"0": {"weights": {"type": "int", "num_bits": 8}}}},
            None,
            "int8",
        ),
        (
            "int4",
            {},
            lambda t: t.update({"model.layers.1.mlp.up_proj.weight_g_idx": torch.ones(9)}),
            "g_idx",
        ),
    ],
)
def test_quantisations_that_are_refused_by_name(llama, tmp_path, kind, keys, change, named):
    source = written(kind, llama, tmp_path / "in")
    stated = support.config_of(source)["quantization_config"]
    support.edit_json(source / "config.json", quantization_config=stated | keys)
    if change:
        support.edit_weights(source / WEIGHTS, change)
    assert named in refusal(source, tmp_path, dequantize=True)


def outcome(source, change):
    """Any error but ours fails the test."""
    out = source.parent / "out"
    try:
        ckptflow.convert(source, out, dequantize=True)
    except CkptflowError:
        assert not out.exists()
        return "refused"
    except Exception as error:
        error.add_note(f"after {change!r:.300}")
        raise
    shutil.rmtree(out)
    return "converted"


@pytest.mark.parametrize("kind", KINDS)
def test_mutations(kind, tmp_path):
    base = support.as_foreign(support.write_sample(tmp_path / "base", support.DECODER))
    source, chance, seen = written(kind, base, tmp_path / "in"), random.Random(kind), Counter()
    is_adapter = kind in ("lora", "dora")
    path = source / (ADAPTER_CONFIG if is_adapter else "config.json")
    original, content = path.read_text(), json.loads(path.read_text())
    absent = ["alpha_pattern", "modules_to_save", "target_parameters", "trainable_token_indices"]
    content.pop("base_model_name_or_path", None)  # any other name would be looked up on the Hub
    for change in edits(content.get("quantization_config", content), absent, chance):
        path.write_text(json.dumps(content | {"base_model_name_or_path": str(base)}))
        seen[outcome(source, change)] += 1
    path.write_text(original)
    path = Path(source, ADAPTER if is_adapter else WEIGHTS)
    original, positions = path.read_bytes(), header_positions(path)
    for number in range(ROUNDS):
        path.write_bytes(mutated(original, positions, chance))
        seen[outcome(source, number)] += 1
    for key in [key for key in safetensors.torch.load(original) if "lora" in key or "_proj" in key][
        -12:
    ]:
        for odd in (torch.ones(()), torch.ones(3), torch.ones(0, 4), torch.ones(2, 2, 2).int()):
            path.write_bytes(original)
            support.edit_weights(path, lambda t, key=key, odd=odd: t.update({key: odd}))
            seen[outcome(source, (key, odd))] += 1
    assert seen["refused"] > ROUNDS / 5
    assert seen["converted"]


def test_a_merge_gives_numpy_its_threads_back(adapter, tmp_path):
    before = threadpool_info()
    ckptflow.convert(adapter, tmp_path / "out")
    assert threadpool_info() == before


def test_an_adapter_beside_whole_weights_is_warned_of(llama, adapter, tmp_path):
    both = shutil.copytree(llama, tmp_path / "both")
    shutil.copytree(adapter, both, dirs_exist_ok=True)
    plain = ckptflow.convert(both, tmp_path / "plain")
    assert f"source.path={both / ADAPTER} and source.base={both}" in str(plain.manifest["warnings"])
    merged = ckptflow.convert(both / ADAPTER, tmp_path / "merged", base=both)
    assert "was not merged" not in str(merged.manifest["warnings"])
    assert ckptflow.diff(merged.path, adapter).same


def test_a_vocabulary_that_grew_in_one_matrix_alone_is_refused(adapter, tmp_path):
    grown = {"base_model.model.lm_head.weight": torch.ones(120, 96)}
    support.edit_weights(adapter / ADAPTER, lambda tensors: tensors.update(grown))
    assert "embed_tokens.weight has 116" in refusal(adapter, tmp_path)
