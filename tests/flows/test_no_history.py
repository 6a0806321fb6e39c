import torch

from tests.flows.harness import manifest, sums

KEYS = ("source.path=model", "target=megatron_tp2")


def test_a_run_with_no_history_needs_no_prefect_and_writes_the_same(shell):
    done = shell.run(
        "convert", *KEYS, "output.path=a", "history=false", PYTHONPROFILEIMPORTTIME="1"
    )
    assert "ckptflow.conversion" in done.stderr and "prefect" not in done.stderr
    assert manifest(shell.folder / "a")["verification"]["verdict"] == "verified"
    shell.run("convert", *KEYS, "output.path=b")
    assert sums(shell.folder / "a") == sums(shell.folder / "b")
    assert "up to date" in shell.run("convert", *KEYS, "output.path=b", "history=false").stdout


def test_a_batch_with_no_history_goes_on_past_a_failure(alone):
    (alone.folder / "configs/batch").mkdir(parents=True)
    jobs = "jobs: [{source.path: nowhere}, {source.path: model, target: meta}]"
    (alone.folder / "configs/batch/mine.yaml").write_text(jobs)
    done = alone.run("batch", "batch=mine", "--config-dir", "configs", "history=false", status=1)
    failed, verified = done.stdout.splitlines()[-2:]
    assert "FAILED" in failed and "verified" in verified
    assert not alone.home.exists()


def test_what_needs_prefect_says_so(alone):
    assert "history=false" in alone.error("convert", *KEYS, "history=false", "runner=dask")
    assert "history=false" in alone.error("schedule", "batch=demo", "history=false")


def test_ignore_and_override_reach_every_command_and_are_replayed(alone):
    torch.save({"v_head.weight": torch.ones(2, 2)}, alone.folder / "model/head [1].pt")
    keys = ('source.ignore=["head *"]', "source.override.rope_theta=700")
    job = ("convert", "source.path=model", "history=false")
    assert "head [1].pt" in alone.error(*job)
    verdict = "source; source.override.rope_theta=700; not read: head [1].pt"
    assert verdict in alone.run(*job, *keys, "output.path=a").stdout
    assert verdict in alone.run("replay", "a", "output.path=b", "history=false").stdout
    assert sums(alone.folder / "a") == sums(alone.folder / "b")
    assert alone.json("diff", "model", "a", *keys)["same"]
    assert not alone.json("diff", "model", "a", status=1)["same"]
    assert "Did you mean" in alone.error(*job, "source.override.rope_thet=700")
