"""What we write loads strictly where Transformer Engine is installed, and comes back from there."""

import itertools
import shutil

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import ckptflow
from tests import model_configs, models
from tests.layouts.megatron import judge, test_clip
from tests.layouts.megatron.cases import Case, assert_same_logits, assert_same_weights, each
from tests.layouts.megatron.judge import TOKENS, Split

pytestmark = pytest.mark.te
RELEASES = ("0.16.1", "0.21.0")
FORMATS = ("torch", "torch_dist")
# Each case is a model and a target, then "grouped" for grouped GEMM.
CASES = {
    Split(tp=2): [
        f"{name} {target}"
        for name in model_configs.DECODERS
        for target in ("megatron", "megatron_dist")
    ],
    Split(pp=2, vpp=2): ["llama3_tied megatron", "qwen3 megatron_dist"],
    Split(ep=2): ["qwen3_moe megatron", "mixtral megatron_dist", "qwen3_moe megatron_dist grouped"],
}


@pytest.fixture(
    scope="module", params=[pytest.param(r, marks=pytest.mark.xdist_group(r)) for r in RELEASES]
)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def run(release):
    with judge.with_transformer_engine(release) as in_that_release:
        ((found,),) = in_that_release(Split(), [("release", {})])
        assert found.startswith(release)
        yield in_that_release


def job(hf, source, outputs, grouped=False, mtp=False):
    arguments = {"spec": judge.describe(hf, mtp), "source": source, "outputs": outputs}
    return "load_and_save", arguments | {"grouped": grouped}


@pytest.mark.parametrize("split", CASES, ids=str)
def test_it_loads_strictly_and_what_it_saves_is_the_same_model(split, run, hf_model, tmp_path):
    jobs, forward = [], {}
    for case in CASES[split]:
        name, target, *words = case.split()
        sizes = split.settings if target == "megatron" else {}
        ours = ckptflow.convert(hf_model(name), tmp_path / case / "ours", target, **sizes).path
        outputs = {form: tmp_path / case / form for form in FORMATS}
        jobs.append(job(hf_model(name), ours, outputs, "grouped" in words))
        if not words:  # whether each weight landed in its place shows only in a forward pass
            forward[case] = judge.logits_job(hf_model(name), outputs["torch"])
    run(split, jobs)
    for case, outputs in zip(forward, judge.run(split, list(forward.values())), strict=True):
        expected = models.logits(hf_model(case.split()[0]), TOKENS)
        assert judge.distance(outputs, expected) < 2e-5, case
    for case in CASES[split]:
        hf = hf_model(case.split()[0])
        for form in FORMATS:
            done = ckptflow.convert(
                tmp_path / case / form, tmp_path / case / f"{form} back", base=hf
            )
            models.assert_same_tensors(models.saved_tensors(done.path), models.saved_tensors(hf))
            assert torch.equal(models.logits(done.path), models.logits(hf))
            assert done.manifest["assumptions"] == []


NEWER = {
    Split(tp=2): each(
        ["qwen3_5_mtp", "gpt2", "gpt_neox", "gemma3", "llama_biases", "qwen2_value"], "", "dist"
    )
    + each(["phi3", "llama_yarn", "qwen2_windows", "ministral", "llama_reward", "kimi_k2"], ""),
    Split(tp=2, ep=2, etp=1): [
        *each(["deepseek_v3_mtp", "glm4_moe_mtp", "qwen3_next_mtp", "gpt_oss"], "", "dist grouped"),
        *("deepseek_v2", "glm4_moe_lite dist", "qwen3_5_moe dist"),
        *("qwen2_moe", "qwen2_moe_sparse dist", "qwen3_moe_dense"),
    ],
    Split(pp=2, vpp=2, pipeline="Et|tt|t|mL"): ["deepseek_v3_mtp"],
    Split(pp=3, pipeline="Et*4|m|L"): ["qwen3_5_mtp"],
}


@pytest.mark.parametrize("split", NEWER, ids=str)
def test_the_newer_families(split, release, run, hf_model, tmp_path, subtests):
    """test_families.py has the logits of these same files."""
    cases, jobs = list(map(Case, NEWER[split])), []
    for case in cases:
        hf, home = hf_model(case.name), tmp_path / case.text
        renamed = release == "0.21.0" and case.mtp and not case.says("dist")
        settings = {"mtp_name": "mtp_model_layer"} if renamed else {}
        ours = case.convert(hf, home / "ours", split, **settings).path
        outputs = {form: home / form for form in FORMATS}
        jobs.append(job(hf, ours, outputs, case.says("grouped"), case.mtp))
    run(split, jobs)
    for case, form in itertools.product(cases, FORMATS):
        with subtests.test(f"{case.text} as {form}"):
            hf, saved = hf_model(case.name), tmp_path / case.text / form
            back = ckptflow.convert(saved, f"{saved} back", base=hf)
            assert_same_weights(back.path, hf)
            assert_same_logits(back.path, hf)
            assert back.manifest["assumptions"] == []


def test_latent_attention_with_no_query_rank(release, run, hf_model, tmp_path):
    hf, saved = hf_model("moonlight"), tmp_path / "saved"
    ours = ckptflow.convert(hf, tmp_path / "ours", "megatron", tp=2)
    assert "0.21 adds a norm to linear_q_proj" in str(ours.manifest["warnings"])
    jobs = [job(hf, ours.path, {"torch_dist": saved})]
    if release == "0.21.0":
        with pytest.raises(RuntimeError, match=r"Missing key.*linear_q_proj\.layer_norm_weight"):
            run(Split(tp=2), jobs)
    else:
        run(Split(tp=2), jobs)
        assert_same_weights(ckptflow.convert(saved, tmp_path / "back", base=hf).path, hf)


@pytest.mark.parametrize("target", ["megatron", "megatron_dist"])
def test_an_output_of_the_first_release_fails_here(target, run, releases, hf_model, tmp_path):
    releases["0.1.0"].convert({"source": hf_model(), "output": tmp_path / "old", "target": target})
    with pytest.raises(RuntimeError, match=r"final_layernorm\._extra_state"):
        run(Split(), [job(hf_model(), tmp_path / "old", {})])
    ckptflow.convert(hf_model(), tmp_path / "old", target, overwrite=True)
    run(Split(), [job(hf_model(), tmp_path / "old", {})])


@pytest.mark.parametrize("target", test_clip.FILES)
def test_the_clip_tower(target, run, tmp_path):
    config = transformers.CLIPVisionConfig(**test_clip.VISION)
    models.randomise(transformers.CLIPVisionModel(config)).save_pretrained(hf := tmp_path / "hf")
    ours = ckptflow.convert(hf, tmp_path / "ours", target, tp=2, norms="te").path
    (saved := tmp_path / "saved").mkdir()
    arguments = {"spec": test_clip.SPEC, "file_pattern": f"{ours}/{test_clip.FILES[target]}"}
    arguments["saved_pattern"] = f"{saved}/state_dict_tp_{{}}.pt"
    run(Split(tp=2), [("load_and_save_clip", arguments)])
    assert ckptflow.diff(ours, saved, base=hf).same


def test_smollm2_comes_back_with_only_a_tokenizer_and_stops(run, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours = ckptflow.convert(f"hf://{name}", tmp_path / "ours", "megatron", tp=3, dtype="float32")
    run(Split(tp=3), [job(ours.manifest["source"]["path"], ours.path, {"torch": tmp_path / "run"})])
    files = ["tokenizer.json", "tokenizer_config.json"]
    snapshot_download(name, allow_patterns=files, local_dir=tmp_path / "tokenizer")
    back = ckptflow.convert(tmp_path / "run", tmp_path / "back", tokenizer=tmp_path / "tokenizer")
    answer = models.reply(back.path)
    print(answer)
    assert "Paris" in answer
    assert answer.endswith("<|im_end|>")
    assert answer == models.reply(ours.manifest["source"]["path"])
    shutil.rmtree(tmp_path)
