"""What each release wrote still verifies, is up to date, and converts back."""

import shutil
from typing import NamedTuple

import pytest
import transformers

import ckptflow
from ckptflow.layouts import LAYOUTS
from tests import model_configs, models, support
from tests.layouts.megatron.test_tokenizer_config import save_with_bare_tokenizer
from tests.support import verify_folder

pytestmark = pytest.mark.flows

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
# What 0.1.0 could not write.
SINCE_0_2 = [
    ("llama", "gguf", {}),
    ("deepseek_v3_mtp", "megatron", {"tp": 2, "pp": 2, "ep": 2}),
    ("deepseek_v3_mtp", "hf", {}),
    ("glm4_moe", "megatron_dist", {}),
    ("gpt_oss", "megatron", {"ep": 2}),
    ("gpt_oss", "megatron_dist", {}),
    ("gemma3", "megatron", {"tp": 2}),
    ("gemma3_vision", "hf", {}),
    ("qwen3_next", "hf", {}),
    ("ministral", "hf", {}),
    ("llama_yarn", "megatron_dist", {}),
    ("llama_reward", "megatron", {"tp": 2}),
    ("gpt2", "megatron", {"tp": 2}),
]
CASES_OF = {"0.1.0": CASES, "0.2.0": CASES + SINCE_0_2}
ONCE_UNSUPPORTED = ("phi3", "gpt2")
EACH_CASE = pytest.mark.parametrize(
    "case",
    [(version, number) for version, cases in CASES_OF.items() for number in range(len(cases))],
    ids=lambda case: "-".join([case[0], *CASES_OF[case[0]][case[1]][:2]]),
    indirect=True,
)


class Case(NamedTuple):
    version: str
    name: str
    target: str
    settings: dict
    call: dict  # the arguments of ``convert`` that the release was called with


@pytest.fixture(scope="module")
def stored(releases, hf_model, tmp_path_factory):
    """Each release's cases, which it has converted."""
    root = tmp_path_factory.mktemp("stored")
    sources = {
        "clip": support.as_foreign(support.write_sample(root / "clip", support.CLIP)),
        "codegeex": support.write_sample(root / "codegeex", support.CODEGEEX, "codegeex"),
    }
    gpt2 = transformers.GPT2Config(vocab_size=101, n_embd=24, n_layer=2, n_head=4)
    for name, model in (("phi3", models.phi3()), ("gpt2", transformers.GPT2LMHeadModel(gpt2))):
        sources[name] = root / name
        model.save_pretrained(sources[name])
    cases = {version: [] for version in releases}
    for version, release in releases.items():
        for number, (name, target, settings) in enumerate(CASES_OF[version]):
            source, output = sources.get(name) or hf_model(name), root / version / str(number)
            call = {"source": source, "output": output, "target": target} | settings
            cases[version].append(Case(version, name, target, settings, call))
        release.convert(*(case.call for case in cases[version]))
    return cases


@pytest.fixture
def case(stored, request):
    version, number = request.param
    return stored[version][number]


def test_the_cases_cover_every_layout_of_the_releases():
    written = {target for _, target, _ in CASES_OF["0.2.0"]}
    assert written == {name for name in LAYOUTS if LAYOUTS[name].architectures}


@EACH_CASE
def test_it_verifies(case):
    manifest, problems = verify_folder(case.call["output"])
    assert (manifest.versions["ckptflow"], problems) == (case.version, [])


@EACH_CASE
def test_it_is_up_to_date_and_left_as_it_is(case):
    files = [path for path in case.call["output"].rglob("*") if path.is_file()]
    before = [path.read_bytes() for path in files]
    assert ckptflow.convert(**case.call).up_to_date
    assert [path.read_bytes() for path in files] == before


@EACH_CASE
def test_copies_of_it_and_its_source_are_up_to_date(case, tmp_path):
    copies = {key: shutil.copytree(case.call[key], tmp_path / key) for key in ("source", "output")}
    level = "logits" if case.name in model_configs.DECODERS else "exact"
    done = ckptflow.convert(**case.call | copies, verify=level)
    assert (done.up_to_date, done.manifest["verification"]["level"]) == (True, level)
    assert verify_folder(done.path)[1] == []


@EACH_CASE
def test_it_converts_back(case, tmp_path):
    name, target, settings = case.name, case.target, case.settings
    source, output = case.call["source"], case.call["output"]
    back = ckptflow.convert(output, tmp_path / "back", name if name == "codegeex" else "hf").path
    if name == "codegeex":
        assert ckptflow.diff(back, source).same
        return
    expected = models.saved_tensors(source)
    if "dtype" in settings:
        expected = {key: tensor.half() for key, tensor in expected.items()}
    if name == "clip" and target.startswith("megatron"):
        encoder = (key for key in expected if key.startswith("vision_model."))
        expected = {key: expected[key] for key in encoder if "post_layernorm" not in key}
    else:
        model_settings = [
            ckptflow.open_checkpoint(folder).architecture for folder in (back, source)
        ]
        assert model_settings[0] == model_settings[1]
    models.assert_same_tensors(models.saved_tensors(back), expected)


@pytest.mark.parametrize(
    "case",
    [("0.1.0", n) for n, (name, *_) in enumerate(CASES) if name in ONCE_UNSUPPORTED],
    indirect=True,
)
def test_an_opaque_output_outlives_the_arrival_of_its_family(case, tmp_path):
    assert ckptflow.open_checkpoint(case.call["source"]).family == "decoder"
    assert verify_folder(case.call["output"])[1] == []
    assert ckptflow.convert(**case.call).up_to_date
    ckptflow.convert(case.call["output"], tmp_path / "out", "megatron")


@EACH_CASE
def test_converting_again_says_what_is_better_now_and_how_to_get_it(case, tmp_path):
    target, settings = case.target, case.settings
    better = []
    if target in ("megatron", "megatron_dist") and case.name != "clip":
        better.append("padding rows")
    if target == "megatron_dist" and case.name in ("gpt_oss", "llama_yarn"):
        better.append("run_config.yaml")
    if case.name == "qwen3_next":
        better.append("full_attention_interval")
    if case.version == "0.1.0" and target == "mistral":
        better.append("max_position_embeddings")
    with_te = target.startswith("mega") and settings.get("norms") != "local"
    if case.version == "0.1.0" and (with_te or target == "megatron_dist"):
        better.append("Transformer Engine")
    call = case.call | {"output": shutil.copytree(case.call["output"], tmp_path / "out")}
    advice = [w for w in ckptflow.convert(**call).manifest["warnings"] if "output.overwrite" in w]
    assert len(advice) == bool(better)
    assert all(lack in advice[0] for lack in better)
    assert ckptflow.convert(**call, overwrite=True).up_to_date == (not better)
    assert "output.overwrite" not in str(ckptflow.convert(**call).manifest["warnings"])


@pytest.mark.parametrize("config", [None, {"model_max_length": 1024}])
def test_a_tokenizer_that_megatron_could_not_use_is_advised_of(config, release, tmp_path):
    hf = save_with_bare_tokenizer("llama", tmp_path / "hf", "tokenizer.json", config)
    call = {"source": hf, "output": tmp_path / "out", "target": "megatron"}
    release.convert(call)
    again = ckptflow.convert(**call)
    assert again.up_to_date
    assert "end token that Megatron needs" in again.manifest["warnings"][-1]
    (hf / "tokenizer_config.json").write_text('{"model_max_length": 8}')
    with pytest.raises(ckptflow.CkptflowError, match="different conversion"):
        ckptflow.convert(**call)


def test_side_files_and_token_ids_that_the_release_passed_over(releases, hf_model, tmp_path):
    coded = shutil.copytree(hf_model(), tmp_path / "coded")
    (coded / "helper.py").write_text("")
    run = support.as_trained(hf_model(), tmp_path / "run")
    calls = {
        "helper.py": {"source": coded},
        "eos_token_id": {"source": run, "tokenizer": models.save_tokenizer(tmp_path / "tokenizer")},
    }
    calls = {lack: call | {"output": tmp_path / lack} for lack, call in calls.items()}
    releases["0.1.0"].convert(*calls.values())
    for lack, call in calls.items():
        done = ckptflow.convert(**call)
        assert done.up_to_date
        assert lack in done.manifest["warnings"][-1]
    (coded / "chat_template.jinja").write_text("{{ messages }}")  # which the release would carry
    with pytest.raises(ckptflow.CkptflowError, match="different conversion"):
        ckptflow.convert(**calls["helper.py"])


def test_a_wrong_model_of_the_release_is_not_called_up_to_date(releases, hf_model, tmp_path):
    args = {"vocab_size": 116, "use_rope_scaling": False, "rope_scaling": model_configs.LLAMA3_ROPE}
    run = support.as_trained(hf_model("llama3_tied"), tmp_path / "run", **args)
    releases["0.1.0"].convert({"source": run, "output": tmp_path / "out"})
    assert verify_folder(tmp_path / "out")[1] == []
    with pytest.raises(
        ckptflow.CkptflowError, match=r"'default' there and 'llama3' here.*overwrite"
    ):
        ckptflow.convert(run, tmp_path / "out")


def test_all_that_it_resharded_as_opaque_still_gives_the_same_tensors(release, hf_model, tmp_path):
    sources = {
        name: hf_model(name) for name in model_configs.ALL.keys() - model_configs.DECODERS.keys()
    }
    for name, change in {
        "parallel": ("gpt_neox", {"use_parallel_residual": True}),
        "halves": ("deepseek_v3", {"rope_interleave": False}),
        "impossible": ("glm4_moe", {"n_group": 5}),
    }.items():
        sources[name] = shutil.copytree(hf_model(change[0]), tmp_path / f"{name} source")
        support.edit_json(sources[name] / "config.json", **change[1])
    calls = {name: {"source": path, "output": tmp_path / name} for name, path in sources.items()}
    release.convert(*calls.values())
    for name, call in calls.items():
        assert ckptflow.convert(**call).up_to_date, name
        assert verify_folder(call["output"])[1] == [], name
        anew = ckptflow.convert(call["source"], tmp_path / f"{name} anew").path
        models.assert_same_tensors(models.saved_tensors(anew), models.saved_tensors(call["output"]))
        assert ckptflow.diff(anew, call["output"]).same, name


def test_an_incomplete_model_that_it_stored_still_opens_and_verifies(release, hf_model, tmp_path):
    source, output = shutil.copytree(hf_model("deepseek_v3"), tmp_path / "in"), tmp_path / "out"
    support.edit_weights(source / support.WEIGHTS, lambda tensors: tensors.pop("model.norm.weight"))
    release.convert({"source": source, "output": output})
    assert verify_folder(output)[1] == []
    stored = ckptflow.open_checkpoint(output)
    assert stored.tensor("lm_head.weight").equal(models.saved_tensors(source)["lm_head.weight"])
    assert ckptflow.diff(output, source, treat_as="raw").same
    for incomplete in (source, output):
        assert "model.norm.weight" in support.refusal(incomplete, tmp_path)
    with pytest.raises(ckptflow.CkptflowError, match=r"model\.norm\.weight"):
        ckptflow.convert(source, output)
    assert ckptflow.convert(source, output, treat_as="raw").up_to_date


def test_what_it_lost_from_a_config_or_a_folder_is_named(release, hf_model, tmp_path):
    lacks = ("rope_scaling.attn_factor", "context length of 32,768", "video_preprocessor_config")
    sources = [shutil.copytree(hf_model("qwen3"), tmp_path / f"in {n}") for n in range(len(lacks))]
    scaling = {"rope_type": "linear", "factor": 2.0, "attn_factor": 0.875}
    support.edit_json(sources[0] / "config.json", rope_scaling=scaling, rope_theta=50000.0)
    support.edit_json(sources[1] / "config.json", drop=["max_position_embeddings"])
    (sources[2] / "video_preprocessor_config.json").write_text('{"fps": 2}')
    calls = [{"source": path, "output": tmp_path / f"out {n}"} for n, path in enumerate(sources)]
    release.convert(*calls)
    for lack, call in zip(lacks, calls, strict=True):
        done = ckptflow.convert(**call)
        assert done.up_to_date, lack
        assert lack in done.manifest["warnings"][-1]
        assert not ckptflow.convert(**call, overwrite=True).up_to_date


def test_a_tensor_is_still_found_under_its_own_key(hf_model):
    key, source = "transformer.h.1.attn.c_attn.weight", hf_model("gpt2")
    assert ckptflow.open_checkpoint(source).tensor(key).equal(models.saved_tensors(source)[key])
