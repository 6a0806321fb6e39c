"""target.quantize: what is chosen, what is refused, and what the verdict can be trusted for."""

import json

import gguf
import numpy as np
import pytest
import torch

import ckptflow
from ckptflow import conversion
from ckptflow.base.errors import VerificationError
from ckptflow.base.runner import Runner
from ckptflow.containers import safetensors
from ckptflow.output.settings import Request, make_target
from ckptflow.source.settings import Source
from ckptflow.storage import Place
from ckptflow.tensors import blocking, quantizing
from ckptflow.tensors.formats import FORMATS, base, fp8
from tests import model_configs, models, support, vision_models
from tests.quantization import common
from tests.source import computed_files

FORMAT_CASES = [
    ("qwen3_moe", "hf", "fp8", 0.03),
    ("qwen3_moe", "hf", "int4", 0.12),
    ("gpt_oss", "hf", "mxfp4", 0.14),
    ("mixtral", "gguf", "q8_0", 0.007),
]
each_format = pytest.mark.parametrize(("name", "target", "choice", "most"), FORMAT_CASES)


@pytest.fixture(scope="module")
def rough(tmp_path_factory):
    home = tmp_path_factory.mktemp("rough")
    sizes = {"qwen3_moe": common.EXPERTS}

    def folder(name):
        path = home / name
        return path if path.exists() else common.save(name, path, **sizes.get(name, {}))

    return folder


@pytest.mark.parametrize(
    ("width", "expected"), [(256, []), (96, ["vLLM"]), (448, ["vLLM", "transformers"])]
)
def test_partial_fp8_blocks_are_warned_of(tmp_path, width, expected):
    sizes = {"hidden_size": 128, "head_dim": 128, "intermediate_size": width}
    out = ckptflow.convert(
        common.save("llama", tmp_path / "in", **sizes), tmp_path / "out", quantize="fp8"
    )
    warnings = " ".join(support.read_manifest(out.path).warnings)
    assert [loader for loader in ("vLLM", "transformers") if loader in warnings] == expected


def test_rounding_to_fp8_is_torchs():
    every_tie = torch.arange(1 << 16, dtype=torch.int32) << 16
    numbers = torch.cat([every_tie + nudge for nudge in (-1, 0, 1)]).view(torch.float32)
    numbers = numbers[numbers.abs() <= 448]
    found = FORMATS["fp8"].pack(numbers.numpy(), np.float32(1))
    assert np.array_equal(found, numbers.to(torch.float8_e4m3fn).view(torch.uint8).numpy())


@each_format
def test_the_reported_error_is_that_of_the_decoded_weights(
    rough, tmp_path, name, target, choice, most
):
    source = rough(name)
    out = common.from_megatron(source, tmp_path, target, quantize=choice, verify="logits")
    result = support.read_manifest(out).verification
    decoded = ckptflow.convert(out, tmp_path / "decoded", dequantize=True, dtype="fp32").path
    before, after = (ckptflow.open_checkpoint(each) for each in (source, decoded))
    pairs = {
        key: (before.tensor(key).double(), after.tensor(key).double()) for key in before.shapes
    }
    pairs = {key: (a, b) for key, (a, b) in pairs.items() if not torch.equal(a, b)}
    errors = {key: ((a - b).norm() / a.norm()).item() for key, (a, b) in pairs.items()}
    whole_a, whole_b = (
        torch.cat([each.flatten() for each in side]) for side in zip(*pairs.values(), strict=True)
    )
    loss = result.quantisation
    assert (loss.tensors, loss.worst_tensor) == (len(errors), max(errors, key=errors.get))
    assert loss.worst_error == pytest.approx(max(errors.values()), abs=1e-6)
    assert loss.relative_error == pytest.approx(
        float((whole_a - whole_b).norm() / whole_a.norm()), abs=1e-6
    )
    assert loss.relative_error < most
    assert 1e-4 < result.logits.max_difference < result.logits.largest
    verdict = common.verdict(out)
    assert f"quantised to {choice.upper()} (" in verdict and "identical" not in verdict
    assert result.source_fingerprint == before.fingerprint()
    assert result.output_fingerprint == ckptflow.open_checkpoint(out, dequantize=True).fingerprint()
    assert ckptflow.verify(out)
    assert (
        ckptflow.diff(source, out, tolerance=2 * most).same and not ckptflow.diff(source, out).same
    )
    assert "source.dequantize=true" in support.refusal(out, tmp_path)
    assert ckptflow.convert(tmp_path / "megatron", out, target, quantize=choice).up_to_date


@each_format
def test_bytes_do_not_depend_on_blocks_tiles_or_slabs(
    rough, tmp_path, monkeypatch, name, target, choice, most
):
    usual = ckptflow.convert(rough(name), tmp_path / "usual", target, quantize=choice).path
    monkeypatch.setattr(blocking, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(quantizing, "_TILE", 100)
    source, chosen = Source(path=str(rough(name))), make_target(target, quantize=choice)
    request = Request(
        source=source, target=chosen, output=str(tmp_path / "small"), slab_bytes=50_000
    )
    conversion.convert(request, Runner(3))
    assert (tmp_path / "small/SHA256SUMS").read_text() == (usual / "SHA256SUMS").read_text()


@pytest.mark.parametrize("name", ["llama3_tied", "mixtral", "qwen3"])
def test_q8_0_is_the_gguf_packages(rough, tmp_path, name):
    floats = ckptflow.convert(rough(name), tmp_path / "floats", "gguf", dtype="fp32").path
    out = common.from_megatron(rough(name), tmp_path, "gguf", quantize="q8_0")
    expected, found = (gguf.GGUFReader(each / "model.gguf") for each in (floats, out))
    assert found.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q8_0
    for plain, tensor in zip(expected.tensors, found.tensors, strict=True):
        data = plain.data
        if data.ndim > 1 and "gate_inp" not in plain.name:
            data = gguf.quants.quantize(data, gguf.GGMLQuantizationType.Q8_0)
        assert (tensor.name, tensor.shape.tolist()) == (plain.name, plain.shape.tolist())
        assert tensor.data.tobytes() == data.tobytes(), tensor.name


def test_a_block_may_end_inside_a_head_of_metas_order(tmp_path):
    source = common.save("llama", tmp_path / "in", head_dim=20)
    meta = ckptflow.convert(source, tmp_path / "meta", "meta", tp=2).path
    outputs = [
        ckptflow.convert(each, tmp_path / f"{number}", quantize="fp8", verify="logits").path
        for number, each in enumerate((meta, source))
    ]
    models.assert_same_tensors(*map(models.saved_tensors, outputs))


STAY_IN_FLOATS = (
    "embed", "wte", "head", "norm", "gate.weight", "router", "expert_gate", "eh_proj", "mtp.fc",
    "input_proj", "weights_proj", "in_proj_a.", "in_proj_b", "compressor", "hc_", "score",
    "e_proj", "h_proj", "tid2eid", "per_layer_model", "tok_emb",
)  # fmt: skip


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in model_configs.ALL
        if name not in ("gpt2", "gpt_oss")
        and not name.endswith("vision")
        and support.is_drawn(name)
    ],
)
def test_every_family_in_fp8(hf_model, tmp_path, name):
    out = ckptflow.convert(
        hf_model(name), tmp_path / "out", quantize="fp8", max_shard_size="50KB"
    ).path
    tensors, config = models.saved_tensors(out), support.config_of(out)
    skipped = config["quantization_config"]["modules_to_not_convert"]
    file_of = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    for key, tensor in tensors.items():
        if tensor.dtype == torch.float8_e4m3fn:
            assert file_of[key] == file_of[f"{key}_scale_inv"]
            assert not any(f".{word}" in key for word in STAY_IN_FLOATS), key
        elif key.endswith(".weight"):
            assert key.removesuffix(".weight") in skipped
            assert (
                tensor.ndim != 2
                or not tensor.numel()
                or any(word in key for word in STAY_IN_FLOATS)
            ), key
    assert config["dtype"] == "float32" and "lm_head" in skipped


@pytest.mark.parametrize("choice", ["fp8", "int4"])
@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_a_vision_encoder_stays_in_floats(tmp_path, name, choice):
    text = {"hidden_size": 96, "moe_intermediate_size": 64}
    source = vision_models.save(name, tmp_path / "in", text=text, vision={"out_hidden_size": 96})
    out = ckptflow.convert(source, tmp_path / "out", quantize=choice).path
    changed = [each.name for each in ckptflow.diff(source, out).tensors]
    assert changed and all(each.startswith("layers.") for each in changed)
    # compressed-tensors has a module for each expert.
    assert any(".experts.0." in key for key in models.saved_tensors(out)) == (choice == "int4")
    again = ckptflow.convert(source, tmp_path / "again", base=out, quantize="base").path
    models.assert_same_tensors(models.saved_tensors(again), models.saved_tensors(out))


@each_format
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "a NaN"), (-torch.inf, "an infinity")])
def test_nan_and_infinity_are_refused_by_name(tmp_path, name, target, choice, most, value, word):
    source = common.save(name, tmp_path / "in", num_hidden_layers=1, **common.EXPERTS)

    def spoil(tensors):
        key = next(
            k
            for k in tensors
            if "experts" in k and k.endswith(("down_proj", "down_proj.weight", "w2.weight"))
        )
        tensors[key].view(-1)[-1] = value

    support.edit_weights(source / support.WEIGHTS, spoil)
    message = support.refusal(source, tmp_path, target, quantize=choice, verify="none")
    assert f"holds {word}" in message and "down" in message


@pytest.mark.parametrize(
    ("name", "target", "choice", "words"),
    [
        ("llama", "hf", "int4", "down_proj.weight has rows of 168 values"),
        ("llama", "gguf", "q8_0", "blk.0.ffn_down.weight has rows of 168 values"),
        ("llama", "gguf", "Q4_K_M", "llama-quantize"),
        ("llama", "gguf", "fp8", "target=gguf has no target.quantize=fp8"),
        ("llama", "hf", "q8_0", "target=gguf has q8_0"),
        ("llama", "megatron", "fp8", "target=megatron has no target.quantize=fp8"),
        ("llama", "hf_bin", "fp8", "target=hf has fp8"),
        ("llama", "hf", "mxfp4", "for gpt-oss's experts"),
        ("llama", "hf", "base", "needs source.base"),
        ("gpt_oss", "hf", "fp8", "target.quantize=mxfp4"),
        ("gpt2", "hf", "fp8", "no Linear layers"),
        ("gemma4_moe", "hf", "int4", "a stack of experts"),
    ],
)
def test_refusals(hf_model, tmp_path, name, target, choice, words):
    assert words in support.refusal(hf_model(name), tmp_path, target, quantize=choice)


def test_bases_that_cannot_be_matched_are_refused(hf_model, tmp_path):
    source = hf_model()
    assert "has no quantization_config" in support.refusal(
        source, tmp_path, base=source, quantize="base"
    )
    asymmetric = computed_files.int4(source, tmp_path / "int4")
    assert "another kind of INT4" in support.refusal(
        source, tmp_path, base=asymmetric, quantize="base"
    )


def test_a_base_gives_its_block_size_and_a_changed_one_makes_the_output_stale(hf_model, tmp_path):
    source, out = hf_model(), tmp_path / "out"
    bases = [computed_files.fp8(source, tmp_path / str(n), cell=(n, 64)) for n in (40, 16)]
    ckptflow.convert(source, out, base=bases[0], quantize="base", verify="logits")
    shapes = [
        {k: (t.dtype, t.shape) for k, t in models.saved_tensors(f).items()} for f in (out, bases[0])
    ]
    assert shapes[0] == shapes[1] and "blocks of 40 x 64" in common.verdict(out)
    with pytest.raises(ckptflow.CkptflowError, match="different conversion"):
        ckptflow.convert(source, out, base=bases[1], quantize="base")


@pytest.mark.parametrize("key", ["up_proj.weight_packed", "up_proj.weight_scale"])
def test_one_wrong_bit_fails(rough, tmp_path, after_writing, key):
    def flip(staging):
        stored = safetensors.read(Place(staging / support.WEIGHTS))
        support.flip_lowest_bit(stored[f"model.layers.1.mlp.{key}"])

    after_writing(flip)
    message = support.refusal(rough("llama"), tmp_path, error=VerificationError, quantize="int4")
    assert "layers.1.mlp.up_proj.weight differs from the encoded source" in message


def test_a_wrong_encoder_fails(rough, tmp_path, monkeypatch):
    pack_nibbles = base.pack_nibbles
    monkeypatch.setattr(base, "pack_nibbles", lambda codes: pack_nibbles(codes[..., ::-1].copy()))
    monkeypatch.setattr(fp8.Fp8, "pack", lambda _, numbers, scales: np.zeros(numbers.shape, "u1"))
    for choice in ("fp8", "int4"):
        message = support.refusal(
            rough("llama"), tmp_path, error=VerificationError, quantize=choice
        )
        assert "further from the source than rounding explains" in message


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_decoding_by_table_is_decoding_by_multiplying(rough, tmp_path, dtype):
    out = ckptflow.convert(rough("qwen3"), tmp_path / "out", quantize="fp8").path
    expected = models.saved_tensors(out)
    for key in [key for key in expected if key.endswith("_scale_inv")]:
        codes, scales = expected[key.removesuffix("_scale_inv")], expected.pop(key)
        spread = torch.kron(scales, torch.ones(128, 128))[: len(codes), : codes.shape[1]]
        expected[key.removesuffix("_scale_inv")] = codes.float() * spread
    ranks = ckptflow.convert(
        out, tmp_path / "ranks", "megatron", tp=2, dequantize=True, dtype=dtype
    )
    found = models.saved_tensors(ckptflow.convert(ranks.path, tmp_path / "back").path)
    models.assert_same_tensors(found, {k: t.to(getattr(torch, dtype)) for k, t in expected.items()})


def test_verify_load_and_the_warning_of_ragged_blocks(rough, tmp_path):
    manifest = ckptflow.convert(
        rough("llama"), tmp_path / "out", quantize="fp8", verify="load"
    ).manifest
    assert "given the decoded weights" in manifest["verification"]["loaded_as"]
    assert any("multiple of 128" in warning for warning in manifest["warnings"])
