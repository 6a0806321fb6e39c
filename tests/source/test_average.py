"""source.average, and source.state_dict."""

import shutil
import tracemalloc

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptflow
from ckptflow.report import words
from tests import models, support


def save_steps(run, name="llama", numbers=(20, 100, 300), dtype="bfloat16"):
    steps = []
    for seed, number in enumerate(numbers):
        saved = models.save(name, run.parent / f"saved-{number}", seed=seed)
        step = ckptflow.convert(saved, run / f"checkpoint-{number}", dtype=dtype).path
        steps.append(support.as_foreign(step))
    return steps


def torch_mean(folders, dtype=None):
    saved = [models.saved_tensors(folder) for folder in folders]
    return {
        key: torch.stack([each[key] for each in saved]).double().mean(0).to(dtype or tensor.dtype)
        for key, tensor in saved[-1].items()
    }


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return save_steps(tmp_path_factory.mktemp("average") / "run", numbers=(5, 20, 100, 300))


@pytest.mark.parametrize("dtype", [None, "float16", "float32"])
def test_the_last_steps_of_a_run(steps, tmp_path, dtype):
    done = ckptflow.convert(
        steps[0].parent, tmp_path / "out", average=3, dtype=dtype, verify="logits"
    )
    expected = torch_mean(steps[1:], dtype and getattr(torch, dtype))
    models.assert_same_tensors(models.saved_tensors(done.path), expected)
    assert done.manifest["computed"]["averaged"] == list(map(str, steps[1:]))
    assert "equal to the mean of 3 checkpoints" in words.verdict(support.read_manifest(done.path))


def test_a_step_is_averaged_with_those_before_it(steps, tmp_path):
    out = ckptflow.convert(steps[2], tmp_path / "out", average=2).path
    models.assert_same_tensors(models.saved_tensors(out), torch_mean(steps[1:3]))
    assert "has 3 up to checkpoint-100" in support.refusal(steps[2], tmp_path, average=4)
    assert "has 4 up to checkpoint-300" in support.refusal(steps[0].parent, tmp_path, average=9)
    assert "has none" in support.refusal(out, tmp_path, average=2)


@pytest.mark.parametrize(
    ("target", "settings"), [("megatron", {"tp": 4}), ("meta", {}), ("hf", {})]
)
@pytest.mark.parametrize("main", [0, 1])
def test_checkpoints_in_different_layouts(steps, tmp_path, target, settings, main):
    inputs = [
        ckptflow.convert(steps[0], tmp_path / "a", "megatron", tp=2, pp=2).path,
        ckptflow.convert(steps[1], tmp_path / "b", "meta", tp=4).path,
        ckptflow.convert(steps[2], tmp_path / "c", "megatron_dist").path,
        steps[3],
    ]
    out = ckptflow.convert(
        inputs[main], tmp_path / "out", target, average=inputs, verify="logits", **settings
    )
    back = ckptflow.convert(out.path, tmp_path / "back").path
    models.assert_same_tensors(models.saved_tensors(back), torch_mean(steps))


@pytest.mark.parametrize("name", ["gpt_oss", "gpt2", "llama3_tied", "deepseek_v3", "qwen3_next"])
def test_fused_transposed_and_tied_tensors(tmp_path, name):
    steps = save_steps(tmp_path / "run", name, (1, 2), "float32")
    out = ckptflow.convert(tmp_path / "run", tmp_path / "out", average=2, verify="logits").path
    models.assert_same_tensors(models.saved_tensors(out), torch_mean(steps))
    ranks = ckptflow.convert(tmp_path / "run", tmp_path / "ranks", "megatron", average=2, tp=2)
    assert ckptflow.diff(out, ranks.path, tolerance=1e-6).same


def test_a_mean_is_quantised_in_the_same_pass(steps, tmp_path):
    mean = ckptflow.convert(steps[-1], tmp_path / "mean", average=2).path
    in_two = ckptflow.convert(mean, tmp_path / "two", quantize="fp8").path
    in_one = ckptflow.convert(
        steps[-1], tmp_path / "one", average=2, quantize="fp8", verify="logits"
    )
    models.assert_same_tensors(models.saved_tensors(in_one.path), models.saved_tensors(in_two))


def test_a_changed_input_makes_the_output_stale(steps, tmp_path):
    run = shutil.copytree(steps[0].parent, tmp_path / "run")
    ckptflow.convert(run, tmp_path / "out", average=3)
    assert ckptflow.convert(run, tmp_path / "out", average=3).up_to_date
    support.edit_weights(
        run / "checkpoint-20" / support.WEIGHTS, lambda all: all["lm_head.weight"].neg_()
    )
    for average in (3, 2, None):
        with pytest.raises(ckptflow.CkptflowError, match="different conversion"):
            ckptflow.convert(run, tmp_path / "out", average=average)


def test_refusals(steps, tmp_path):
    other = shutil.copytree(steps[0], tmp_path / "other")
    support.edit_json(other / "config.json", rms_norm_eps=0.5)
    for average, expected in [
        ([other, steps[1]], "norm_eps: 0.5 against 0.0003"),
        ([steps[1], steps[1]], "twice"),
        ([steps[0], steps[2]], "does not name source.path"),
        ([steps[1], tmp_path / "absent"], "absent"),
        *((value, "a number of steps") for value in (0, [], "3", True, 2.0, [1])),
        (10**9, "above the limit"),
    ]:
        assert expected in support.refusal(steps[1], tmp_path, average=average)
    with pytest.raises(ckptflow.CkptflowError, match="overlaps the source"):
        ckptflow.convert(steps[1], steps[0] / "out", average=steps[:2])


def test_integers_must_be_equal(tmp_path):
    paths = [tmp_path / name / "model.pt" for name in "abc"]
    for number, path in enumerate(paths):
        path.parent.mkdir()
        torch.save(
            {"fc.weight": torch.full((3,), float(number)), "ids": torch.tensor([number // 2])}, path
        )
    out = ckptflow.convert(paths[0], tmp_path / "out", average=paths[:2]).path
    expected = {"fc.weight": torch.full((3,), 0.5), "ids": torch.tensor([0])}
    models.assert_same_tensors(models.saved_tensors(out), expected)
    assert "ids is int64, so it cannot be averaged" in support.refusal(
        paths[0], tmp_path, average=paths
    )


def test_buffers_do_not_grow_with_the_number_of_inputs(tmp_path):
    for number in range(12):
        (step := tmp_path / f"run/step-{number}").mkdir(parents=True)
        torch.save({"fc.weight": torch.ones(2048, 1024)}, step / "model.pt")
    peaks = []
    for average in (2, 12):
        tracemalloc.start()
        ckptflow.convert(tmp_path / "run", tmp_path / str(average), average=average, workers=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (2 << 20)  # which is one block of one input


@pytest.mark.parametrize("form", ["nested", "unnamed", "dcp"])
def test_the_user_chooses_a_state_dict(steps, tmp_path, form):
    trained, ema = map(models.saved_tensors, steps[:2])
    source = support.with_config(steps[0], tmp_path / "in")
    if form == "dcp":
        dcp.save({"model": trained, "ema": ema}, checkpoint_id=source, no_dist=True)
    elif form == "nested":
        torch.save(
            {"state_dict": {"module": trained, "ema": {"module": ema}}},
            source / "pytorch_model.bin",
        )
    else:
        torch.save({"net": trained, "ema": ema}, source / "last.pt")
    out = ckptflow.convert(source, tmp_path / "out", state_dict="ema").path
    models.assert_same_tensors(models.saved_tensors(out), ema)
    verdict = words.verdict(support.read_manifest(out))
    assert "to the source's ema; not read: " in verdict and "not read: ema" not in verdict
    assert "is no dict of tensors" in support.refusal(source, tmp_path, state_dict="emma")
    if form != "unnamed":
        with pytest.raises(ckptflow.CkptflowError, match="differs in state_dict"):
            ckptflow.convert(source, out)


def test_a_layout_with_one_state_dict_refuses_the_choice(steps, tmp_path):
    ranks = ckptflow.convert(steps[0], tmp_path / "ranks", "megatron").path
    shards = ckptflow.convert(steps[0], tmp_path / "shards", shards=2).path
    for source in (ranks, shards, steps[0]):
        assert "source.state_dict" in support.refusal(source, tmp_path, state_dict="ema")
