"""What megatron-core itself saved of the newer families, with its local layers, converts back."""

import shutil

import pytest

import ckptflow
from tests import models
from tests.layouts.megatron import judge
from tests.layouts.megatron.cases import Case, assert_same_logits, assert_same_weights, each
from tests.layouts.megatron.judge import Split

pytestmark = pytest.mark.megatron

# "dist" is here the format that Megatron saves, and "grouped" is its GroupedMLP.
SAVED = {
    Split(tp=2): [
        *each(["gpt2", "qwen3_5_mtp", "qwen2_value"], "", "dist"),
        *each(["gpt_neox", "phi3", "llama_yarn", "qwen2_windows", "moonlight"], ""),
        *each(["gemma3", "llama_biases", "ministral", "llama_reward", "kimi_k2"], "dist"),
    ],
    Split(tp=2, ep=2, etp=1): [
        *each(["deepseek_v3_mtp", "gpt_oss", "qwen3_next_mtp"], "", "dist"),
        *each(["glm4_moe_mtp", "qwen2_moe_sparse", "deepseek_v2"], "dist"),
        *("glm4_moe_lite", "qwen2_moe grouped", "qwen3_moe_dense"),
    ],
    Split(tp=4, ep=2, etp=1): ["qwen3_5_moe", "deepseek_v3"],
    Split(pp=2): ["qwen3_5_mtp unused_head"],
    Split(tp=2, ep=4, etp=1): ["glm4_moe"],
    Split(pp=3, vpp=2, pipeline="E|t||ttt|m|L"): [
        "deepseek_v3_mtp pipeline",
        "qwen3_5_mtp pipeline",
    ],
}
CASES = [Case(text) for texts in SAVED.values() for text in texts]


@pytest.fixture(scope="module")
def saved(hf_model, tmp_path_factory):
    """A folder for each case. test_families.py proves the route by which Megatron got it."""
    root = tmp_path_factory.mktemp("saved")
    for split, texts in SAVED.items():
        jobs = []
        for case in map(Case, texts):
            hf, source = hf_model(case.name), root / "sources" / case.text
            # Only torch_dist loads into grouped experts.
            Case(f"{case.name} local {'dist' * case.says('grouped')}").convert(hf, source, split)
            arguments = {
                "spec": judge.describe(hf, case.mtp),
                "source": source,
                "norms": "local",
                "root": root / case.text,
                "form": "torch_dist" if case.says("dist") else "torch",
                "grouped": case.says("grouped"),
            }
            jobs.append(("save", arguments))
        judge.run(split, jobs)
    yield root
    shutil.rmtree(root)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.text)
def test_with_its_base_it_is_bit_identical(case, saved, hf_model, tmp_path):
    hf = hf_model(case.name)
    back = ckptflow.convert(saved / case.text, tmp_path / "back", base=hf)
    assert_same_weights(back.path, hf)
    assert_same_logits(back.path, hf)
    # The judge records one argument that no release has.
    assert ["vision_attention_backend" in each for each in back.manifest["assumptions"]] == [True]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.text)
def test_with_only_a_tokenizer_it_gives_the_same_logits(case, saved, hf_model, tmp_path):
    tokenizer = models.save_tokenizer(tmp_path / "tokenizer", pad_token="w0")
    # Megatron has no argument for this.
    told = {"window_rope_theta": 3000.0} if case.name == "gemma3" else {}
    back = ckptflow.convert(saved / case.text, tmp_path / "back", tokenizer=tokenizer, model=told)
    assert_same_logits(back.path, hf_model(case.name), case.mtp)


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ("gpt_oss", "00_000 01_001"),
        ("deepseek_v3", "00_000 01_001 02_000 03_001"),
        ("glm4_moe", "00_000 00_002 01_001 01_003"),
    ],
)
def test_with_whole_experts_the_rank_folders_form_no_grid(case, ranks, saved):
    found = sorted(path.name for path in (saved / case).glob("iter_*/mp_rank_*"))
    assert found == [f"mp_rank_{rank}" for rank in ranks.split()]
