"""Checkpoints that megatron-core itself saved, with no file of ours beside them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.distributed.checkpoint as dcp

import ckptflow
from ckptflow.base.errors import CkptflowError
from tests import model_configs, models
from tests.layouts.megatron import judge
from tests.layouts.megatron.judge import TOKENS, Split

pytestmark = pytest.mark.megatron

# Each is a model, a format, then "local" for those norm names, "grouped" for GroupedMLP, and
# "singleton" for the torch_dist variant with a key for each layer, expert and half of fc1.
SAVED = {
    Split(tp=2, pp=2): ["llama torch", "llama torch_dist", "llama3_tied torch local"],
    Split(tp=4): ["llama3_tied torch", "llama3_tied torch_dist", "qwen2 torch_dist singleton"],
    Split(pp=2, vpp=2): ["mistral torch", "llama_mha torch_dist", "qwen3 torch local"],
    Split(pp=3, first_stage_layers=1, last_stage_layers=2): ["qwen2 torch"],
    Split(ep=2): ["mixtral torch", "qwen3_moe torch_dist local"],
    Split(tp=2, ep=2): [
        *("qwen3_moe torch local", "mixtral torch local grouped", "mixtral torch_dist"),
        *("qwen3_moe torch_dist local grouped", "mixtral torch_dist singleton"),
    ],
}
CASES = [case for cases in SAVED.values() for case in cases]
BOTH_FORMATS = pytest.mark.parametrize("case", ["llama torch", "llama torch_dist"])
VOCABULARY = {"vocab_size": model_configs.SIZES["vocab_size"]}
ITERATION = "iter_0000020"

WITHOUT_MEGATRON = """
import json, sys
sys.modules["megatron"] = None  # importing it now fails
import ckptflow
for source, output, vocab_size in json.loads(sys.argv[1]):
    ckptflow.convert(source, output, model={"vocab_size": vocab_size})
"""


@pytest.fixture(scope="module")
def saved(hf_model, tmp_path_factory):
    """A folder for each case. The model reaches Megatron by a route that test_logits.py proves."""
    root = tmp_path_factory.mktemp("saved")
    for split, cases in SAVED.items():
        jobs = []
        for case in cases:
            name, form, *words = case.split()
            norms = "local" if "local" in words else "te"
            source = root / "sources" / f"{name}_{norms}"
            ckptflow.convert(hf_model(name), source, "megatron_dist", norms=norms)
            arguments = {"spec": judge.describe(hf_model(name)), "source": source, "norms": norms}
            arguments |= {"root": root / case, "form": form, "grouped": "grouped" in words}
            jobs.append(("save", arguments | {"singleton_local_shards": "singleton" in words}))
        judge.run(split, jobs)
    yield root
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def converted(saved, hf_model):
    jobs = []
    for case in CASES:
        config = json.loads((hf_model(case.split()[0]) / "config.json").read_text())
        jobs.append((str(saved / case), str(saved / "hf" / case), config["vocab_size"]))
    command = [sys.executable, "-c", WITHOUT_MEGATRON, json.dumps(jobs)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    return saved / "hf"


def assert_converts_to(source, hf, output, **settings):
    done = ckptflow.convert(source, output, **{"model": VOCABULARY} | settings)
    models.assert_same_tensors(models.saved_tensors(output), models.saved_tensors(hf))
    return done


@pytest.mark.parametrize("case", CASES)
def test_converts_to_the_model_that_it_was_made_from(case, converted, hf_model):
    original, output = hf_model(case.split()[0]), converted / case
    models.assert_same_tensors(models.saved_tensors(output), models.saved_tensors(original))
    assert torch.equal(models.logits(output, TOKENS), models.logits(original, TOKENS))
    notes = json.loads((output / "conversion.json").read_text())["notes"]
    assert "Optimizer and RNG state were skipped without being read." in notes


def test_the_cases_hold_what_they_are_meant_to(saved):
    first = "mp_rank_00_000/model_optim_rng.pt"
    grouped = (saved / "mixtral torch local grouped" / ITERATION / first).read_bytes()
    for name in (b"experts.weight1", b"._extra_state", b"megatron.core.enums", b"numpy"):
        assert name in grouped
    index = (saved / "mixtral torch_dist singleton" / ITERATION / ".metadata").read_bytes()
    assert b"layers.3.mlp.experts.experts.5.linear_fc1.weight_w" in index


@BOTH_FORMATS
def test_optimizer_bytes_are_never_read(case, saved, tmp_path):
    """Counted by the kernel, so that no way of reading a file escapes."""
    if not Path("/proc/self/io").exists():
        pytest.skip("needs Linux's count of bytes read")

    def bytes_read(source, output):
        before = int(Path("/proc/self/io").read_text().split()[1])
        ckptflow.convert(source, tmp_path / output, model=VOCABULARY)
        return int(Path("/proc/self/io").read_text().split()[1]) - before

    source = shutil.copytree(saved / case, tmp_path / "source")
    bytes_read(source, "imports")
    before = bytes_read(source, "small")
    extra = torch.zeros(1 << 22)
    if case == "llama torch":
        rewrite_ranks(source, lambda state: state["optimizer"].update(more=extra))
    else:
        resave_dist(source, {"optimizer.state.exp_avg_sq.output_layer.weight": extra})
    assert bytes_read(source, "large") < before + extra.nbytes / 8


def rewrite_ranks(root, change):
    for path in root.glob("*/mp_rank_*/*.pt"):
        state = torch.load(path, weights_only=False)  # the test's own file
        change(state)
        torch.save(state, path)


def resave_dist(root, more):
    """Save the same tensors again with torch's own writer, with more entries."""
    folder = root / ITERATION
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(e.size) for key, e in entries.items() if hasattr(e, "size")}
    plain = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
    dcp.load(tensors, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**plain), no_dist=True)
    for path in [folder / ".metadata", *folder.glob("*.distcp")]:
        path.unlink()
    planner = dcp.DefaultSavePlanner(**plain)
    dcp.save(tensors | more, checkpoint_id=folder, planner=planner, no_dist=True)


def test_common_state_may_be_an_entry(saved, hf_model, tmp_path):
    source = shutil.copytree(saved / "llama torch_dist", tmp_path / "source")
    common = source / ITERATION / "common.pt"
    resave_dist(source, {"common_state/shard_0_1": [torch.load(common, weights_only=False)]})
    common.unlink()
    assert_converts_to(source, hf_model(), tmp_path / "out")


def test_transformer_engines_grouped_experts_and_extra_state(saved, hf_model, tmp_path):
    def as_te_saves(state):
        for key in [key for key in state["model"] if ".local_experts." in key]:
            before, after = key.split(".local_experts.")
            expert, linear, leaf = after.split(".")
            value = state["model"].pop(key)
            if leaf == "weight":
                state["model"][f"{before}.{linear}.weight{expert}"] = value
            else:
                state["model"][f"{before}.{linear}.{leaf}"] = torch.ones(9, dtype=torch.uint8)

    source = shutil.copytree(saved / "mixtral torch", tmp_path / "source")
    rewrite_ranks(source, as_te_saves)
    assert_converts_to(source, hf_model("mixtral"), tmp_path / "out")


@BOTH_FORMATS
def test_the_tracker_picks_the_iteration_unless_the_path_names_one(case, saved, hf_model, tmp_path):
    source = shutil.copytree(saved / case, tmp_path / "source")
    models.decoder("llama", seed=1).save_pretrained(other := tmp_path / "other")
    ckptflow.convert(other, tmp_path / "later", "megatron", tp=2)
    (tmp_path / "later/release").rename(source / "iter_0000030")
    assert_converts_to(source, hf_model(), tmp_path / "tracked")
    tracker = source / "latest_checkpointed_iteration.txt"
    tracker.write_text("30\n")
    assert_converts_to(source, other, tmp_path / "moved")
    assert_converts_to(source / ITERATION, hf_model(), tmp_path / "named")
    tracker.write_text("40")
    with pytest.raises(CkptflowError, match="iter_0000040, which is not there"):
        ckptflow.convert(source, tmp_path / "absent")


@BOTH_FORMATS
def test_the_true_vocabulary_must_be_stated(case, saved, hf_model, tmp_path):
    with pytest.raises(CkptflowError, match=r"model\.vocab_size=.*source\.tokenizer"):
        ckptflow.convert(saved / case, tmp_path / "out")
    with pytest.raises(CkptflowError, match="256 embedding rows"):
        ckptflow.convert(saved / case, tmp_path / "out", model={"vocab_size": 257})
    words = {f"w{number}": number for number in range(VOCABULARY["vocab_size"])}
    (folder := tmp_path / "tokenizer").mkdir()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.save(str(folder / "tokenizer.json"))
    assert_converts_to(saved / case, hf_model(), tmp_path / "out", model={}, tokenizer=folder)
    assert (tmp_path / "out/tokenizer.json").read_text() == (folder / "tokenizer.json").read_text()


def with_args(saved, case, tmp_path, **changes):
    source = shutil.copytree(saved / case, tmp_path / "source")
    rewrite_ranks(source, lambda state: vars(state["args"]).update(changes))
    return source


@pytest.mark.parametrize(
    "args",
    [{"vocab_size": 115}, {"vocab_size": 116, "null_tokenizer_eod_id": None}],
    ids=["adds_a_token_before_0.18", "adds_none_from_0.18"],
)
def test_the_null_tokenizer_states_the_vocabulary(args, saved, hf_model, tmp_path):
    source = with_args(saved, "llama torch", tmp_path, tokenizer_type="NullTokenizer", **args)
    assert_converts_to(source, hf_model(), tmp_path / "out", model={})


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("expert_tensor_parallel_size", 2, "expert tensor parallel"),
        ("position_embedding_type", "mrope", "position_embedding_type=mrope"),
        ("normalization", "LayerNorm", "normalization=LayerNorm"),
        ("multi_latent_attention", True, "multi_latent_attention"),
        ("rotary_percent", 0.5, "rotary_percent=0.5"),
        ("moe_layer_freq", [0, 1, 1, 1], "moe_layer_freq"),
        ("moe_router_score_function", "sigmoid", "moe_router_score_function=sigmoid"),
        ("moe_router_load_balancing_type", "sinkhorn", "sinkhorn"),
        ("moe_router_load_balancing_type", ["sinkhorn"], "sinkhorn"),
        ("moe_mlp_glu_interleave_size", 32, "moe_mlp_glu_interleave_size=32"),
        ("use_legacy_models", True, "use_legacy_models"),
    ],
)
def test_args_that_no_family_has_are_refused_by_name(key, value, named, saved, tmp_path):
    source = with_args(saved, "mixtral torch", tmp_path, **{key: value})
    with pytest.raises(CkptflowError, match=named):
        ckptflow.convert(source, tmp_path / "out", model=VOCABULARY)
    assert not (tmp_path / "out").exists()


FC2 = "decoder.layers.0.mlp.linear_fc2."


@pytest.mark.parametrize(
    ("key", "dtype", "named"),
    [
        (FC2 + "weight", torch.float8_e4m3fn, "quantised"),
        (FC2 + "weight", torch.int8, "quantised"),
        (FC2 + "weight_quantizer._amax", torch.float32, "quantised"),
        (FC2 + "adapter.linear_in.weight", torch.float32, "LoRA"),
        ("decoder.layers.0._flat_param", torch.float32, "FSDP"),
        ("language_model.encoder.layers.0.mlp.dense_4h_to_h.weight", torch.float32, "legacy"),
    ],
)
def test_tensors_that_no_family_has_are_refused_by_name(key, dtype, named, saved, tmp_path):
    source = shutil.copytree(saved / "llama torch", tmp_path / "source")
    rewrite_ranks(source, lambda state: state["model"].update({key: torch.ones(96, 84).to(dtype)}))
    with pytest.raises(CkptflowError, match=named):
        ckptflow.convert(source, tmp_path / "out", model=VOCABULARY)


def test_torch_dist_without_its_marker_is_not_taken_for_fsdp(hf_model, tmp_path):
    run = ckptflow.convert(hf_model(), tmp_path / "run", "megatron_dist").path
    (run / "release/metadata.json").unlink()
    with pytest.raises(CkptflowError, match=r"metadata\.json of torch_dist"):
        ckptflow.convert(run / "release", tmp_path / "out")


@pytest.mark.parametrize(
    ("case", "lost"),
    [
        ("llama torch", "mp_rank_01_001"),
        ("llama torch", "mp_rank_00_000"),
        ("mixtral torch", "mp_rank_00_001"),
        ("llama torch_dist", "__3_0.distcp"),
        ("llama torch_dist", ".metadata"),
    ],
)
def test_a_missing_file_is_named(case, lost, saved, tmp_path):
    source = shutil.copytree(saved / case, tmp_path / "source", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(CkptflowError, match=lost):
        ckptflow.convert(source, tmp_path / "out", model=VOCABULARY)
