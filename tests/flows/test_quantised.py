"""The commands on quantised outputs and on averages."""

import gguf
import numpy as np
import pytest

import ckptflow
from tests import support
from tests.quantization import common
from tests.source.test_average import save_steps

pytestmark = pytest.mark.flows


def test_an_average_is_quantised_inspected_compared_verified_and_replayed(shell):
    first, second = save_steps(shell.folder / "run", numbers=(1, 2))
    done = shell.json("convert", f"source.average=[{first},{second}]", "target.quantize=fp8")
    out = done["output"]
    assert out.endswith("hf_fp8_average2") and done["manifest"]["verification"]["quantisation"]
    report = shell.json("inspect", out)
    assert report["quantisation"]["settings"]["weight_block_size"] == [128, 128]
    assert report["quantisation"]["stored_dtypes"]["float8_e4m3fn"] == 28
    assert report["architecture"]["num_layers"] == 4
    assert "B was decoded from fp8" in shell.run("diff", first, out, status=1).stdout
    assert "equal to the mean of 2 checkpoints quantised to FP8" in shell.run("verify", out).stdout
    assert shell.json("replay", out, "output.path=again", "history=false")["differing_files"] == []


def test_replay_refuses_the_output_of_a_transform(shell, hf_model):
    out = ckptflow.convert(hf_model(), shell.folder / "out", transform=lambda _, each: -each).path
    assert "was written with a transform" in shell.error("replay", out)


def test_inspect_describes_what_cannot_be_decoded(shell, llama):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    support.edit_json(llama / "config.json", quantization_config=settings)
    assert "gptq bits=4 group_size=128" in shell.run("inspect", llama).stdout

    writer = gguf.GGUFWriter(path := shell.folder / "gemma.gguf", "gemma3")
    writer.add_block_count(26)
    codes = np.zeros((8, 144), np.uint8)
    writer.add_tensor("blk.0.attn_q.weight", codes, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    report = shell.json("inspect", path)
    assert (report["quantisation"]["method"], report["parameters"]) == ("Q4_K", 8 * 256)
    assert report["architecture"] == {"model_type": "gemma3", "num_layers": 26}

    source = common.save("qwen3", shell.folder / "qwen3")
    out = ckptflow.convert(source, shell.folder / "q8", "gguf", quantize="q8_0").path
    report = shell.json("inspect", out, "--fingerprint")
    assert report["quantisation"]["method"] == "Q8_0" and "megatron" in report["targets"]
    assert report["fingerprint"] == report["provenance"]["fingerprint"]
