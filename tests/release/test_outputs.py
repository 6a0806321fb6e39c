"""What the release wrote still verifies, is up to date, and converts back."""

import shutil

import pytest
import transformers

import ckptflow
from ckptflow.checks.published import verify_folder
from ckptflow.layouts import LAYOUTS
from tests import models
from tests.checks import support

# model, target, settings
CASES = [
    ("llama", "hf", {"shards": 2}),
    ("llama3_tied", "hf_bin", {}),
    ("llama", "hf", {"dtype": "float16"}),
    ("llama3_tied", "meta", {"tp": 4}),
    ("llama", "meta_merged", {}),
    ("mixtral", "mistral", {}),
    ("mistral", "mistral", {}),
    ("qwen2", "mindspore", {}),
    ("llama3_tied", "megatron", {"tp": 2, "pp": 2, "vpp": 2}),
    ("mistral", "megatron", {"norms": "local"}),
    ("qwen3_moe", "megatron", {"tp": 2, "ep": 2}),
    ("qwen3", "megatron_dist", {}),
    ("mixtral", "megatron_dist", {"norms": "local"}),
    ("clip", "hf", {}),
    ("clip", "openai_clip", {}),
    ("clip", "megatron", {"tp": 2}),
    ("clip", "megatron_clip", {"tp": 2, "norms": "te"}),
    ("codegeex", "codegeex", {"tp": 2}),
    ("phi3", "hf", {"shards": 3}),
    ("phi3", "hf_bin", {}),
    ("gpt2", "hf", {"shards": 2}),
    ("gpt2", "hf_bin", {"shards": 2}),
]
EACH_CASE = pytest.mark.parametrize("case", range(len(CASES)), ids=lambda n: "-".join(CASES[n][:2]))


@pytest.fixture(scope="module")
def stored(in_release, hf_model, tmp_path_factory):
    """For each case, the arguments of ``convert`` that the release was called with."""
    root = tmp_path_factory.mktemp("stored")
    sources = {name: hf_model(name) for name in models.DECODERS}
    sources["clip"] = support.as_foreign(support.write_sample(root / "clip", support.CLIP))
    sources["codegeex"] = support.write_sample(root / "codegeex", support.CODEGEEX, "codegeex")
    gpt2 = transformers.GPT2Config(vocab_size=101, n_embd=24, n_layer=2, n_head=3)
    for name, model in (("phi3", models.phi3()), ("gpt2", transformers.GPT2LMHeadModel(gpt2))):
        sources[name] = root / name
        model.save_pretrained(sources[name])
    calls = [
        {"source": sources[name], "output": root / str(number), "target": target} | settings
        for number, (name, target, settings) in enumerate(CASES)
    ]
    in_release(*calls)
    return calls


def test_the_cases_cover_every_layout():
    assert {target for _, target, _ in CASES} == set(LAYOUTS)


@EACH_CASE
def test_it_verifies(stored, case):
    manifest, problems = verify_folder(stored[case]["output"])
    assert (manifest.versions["ckptflow"], problems) == ("0.1.0", [])


@EACH_CASE
def test_it_is_up_to_date_and_left_as_it_is(stored, case):
    files = [path for path in stored[case]["output"].rglob("*") if path.is_file()]
    before = [path.read_bytes() for path in files]
    assert ckptflow.convert(**stored[case]).up_to_date
    assert [path.read_bytes() for path in files] == before


@EACH_CASE
def test_copies_of_it_and_its_source_are_up_to_date(stored, case, tmp_path):
    copies = {
        key: shutil.copytree(stored[case][key], tmp_path / key) for key in ("source", "output")
    }
    level = "logits" if CASES[case][0] in models.DECODERS else "exact"
    done = ckptflow.convert(**stored[case] | copies, verify=level)
    assert (done.up_to_date, done.manifest["verification"]["level"]) == (True, level)
    assert verify_folder(done.path)[1] == []


@EACH_CASE
def test_it_converts_back(stored, case, tmp_path):
    name, target, settings = CASES[case]
    source, output = stored[case]["source"], stored[case]["output"]
    back = ckptflow.convert(output, tmp_path / "back", name if name == "codegeex" else "hf").path
    if name == "codegeex":
        assert ckptflow.diff(back, source).same
        return
    expected = models.saved_tensors(source)
    if "dtype" in settings:
        expected = {key: tensor.half() for key, tensor in expected.items()}
    if name == "clip" and target.startswith("megatron"):
        tower = (key for key in expected if key.startswith("vision_model."))
        expected = {key: expected[key] for key in tower if "post_layernorm" not in key}
    else:
        facts = [ckptflow.open_checkpoint(folder).architecture for folder in (back, source)]
        assert facts[0] == facts[1]
    models.assert_same_tensors(models.saved_tensors(back), expected)
