"""Slabs are bounded by what they write, and a run with no Prefect goes on from them."""

import signal

import pytest

import ckptflow
from ckptflow import conversion
from ckptflow.base.runner import Runner
from ckptflow.output.copies import writes_of
from ckptflow.output.settings import Request, make_target
from ckptflow.source.settings import Source
from ckptflow.storage import Place
from ckptflow.storage.files import stamps
from tasks import cluster
from tests import support
from tests.checks.test_divergence import diverge
from tests.flows.conftest import alone
from tests.flows.harness import sums
from tests.flows.test_resume import JOB, MIDWAY, ONE_AT_A_TIME

__all__ = ["alone"]


@pytest.mark.parametrize(
    ("name", "target", "settings"),
    [
        ("mixtral", "megatron", {"tp": 2, "ep": 6, "dtype": "bf16"}),
        ("llama", "meta", {"tp": 2, "embedding_split": "width"}),
        ("gpt_oss", "hf", {}),
        ("llama", "mindspore", {}),
    ],
)
def test_a_slab_is_bounded_by_what_it_writes(hf_model, tmp_path, name, target, settings):
    source, chosen = Source(path=str(hf_model(name))), make_target(target, **settings)
    request = Request(source=source, target=chosen, output=str(tmp_path / "cut"), slab_bytes=10_000)
    slabs = conversion.dry_run(request).plan.slabs
    assert max(sum(write.length for write in writes_of(slab)) for slab in slabs) < 5 * 10_000
    whole = ckptflow.convert(hf_model(name), tmp_path / "whole", target, **settings)
    assert sums(tmp_path / conversion.convert(request, Runner()).path.name) == sums(whole.path)


def test_nans_are_counted_in_a_tensor_that_is_cut(tmp_path):
    expected, source = diverge(tmp_path / "in"), Source(path=str(tmp_path / "in"))
    request = Request(
        source=source, target=make_target("hf"), output=str(tmp_path / "out"), slab_bytes=2000
    )
    assert conversion.convert(request, Runner()).manifest.non_finite == expected


def test_a_killed_run_with_no_history_resumes(alone):
    alone.run(*JOB, ONE_AT_A_TIME, "history=false", fault=("kill", MIDWAY), status=-signal.SIGKILL)
    next(alone.folder.glob(".out.ckptflow/records/*/slab-0-*")).write_text('{"crcs": "')
    assert "done by an earlier run" in alone.run(*JOB, "history=false").stderr
    expected = support.convert(alone.folder / "model", alone.folder, "megatron", tp=2)
    assert sums(alone.folder / "out") == sums(expected) and not list(alone.folder.glob(".out*"))


def test_what_a_dask_worker_must_have(llama, tmp_path, monkeypatch):
    weights, staging = llama / support.WEIGHTS, str(tmp_path)
    same, files = cluster.describe_installation(), stamps([Place(weights)])
    assert cluster.find_problem(same, {}, files, staging) == ""
    assert "the command has 0.0" in cluster.find_problem(
        same | {"ckptflow": "0.0"}, {}, files, staging
    )
    assert "cannot see" in cluster.find_problem(same, {}, files, f"{staging}/absent")
    monkeypatch.setattr(cluster, "load_plugins", lambda: {"mine": "2"})
    assert "has the plugin mine 2" in cluster.find_problem(same, {"mine": "1"}, files, staging)
    weights.write_bytes(weights.read_bytes())
    assert "has another file at" in cluster.find_problem(same, {}, files, staging)
    weights.unlink()
    assert cluster.find_problem(same, {}, files, staging) == f"cannot see {weights}"
