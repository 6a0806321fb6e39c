"""Exports beside a run that is still saving and deleting its steps."""

import os
import shutil
import time

import pytest

import ckptflow
from ckptflow import steps
from ckptflow.storage import Place
from ckptflow.stores import readiness
from flows.cli import batches, config, globs, running
from flows.cli.results import Result
from tests import models, support


@pytest.fixture
def run(tmp_path, hf_model, monkeypatch):
    """``run(20)`` saves a step as Trainer does. ``without`` names what it has not yet written."""
    monkeypatch.chdir(tmp_path)
    whole = shutil.copytree(hf_model(), tmp_path / "whole")
    models.save_tokenizer(whole)
    (whole / "trainer_state.json").write_text("{}")

    def save(number, without=()):
        step = tmp_path / f"run/checkpoint-{number}"
        return shutil.copytree(
            whole, step, ignore=shutil.ignore_patterns(*without), dirs_exist_ok=True
        )

    return save


def export(**keys):
    job = {"source.path": "run/checkpoint-*", "output.path": "out/{name}"} | keys
    done = []
    running.run_batch(
        globs.expand(batches.resolve([job], [], None, "")), running.without_history, done
    )
    return {each.match.removeprefix("checkpoint-"): each.status for each in done}


def convert(path):
    running.without_history(
        result := Result(config.compose([f"source.path={path}", "output.path=one"]))
    )
    return result


def make_old(folder):
    then = time.time() - readiness.FRESH_SECONDS - 1
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (then, then))


def cut_short(step):
    os.truncate(step / support.WEIGHTS, 50_000)
    return step


@pytest.mark.parametrize("without", [("token*", "trainer_state*"), ("trainer_state*",), ("*",)])
def test_a_step_waits_for_trainers_last_file(run, tmp_path, without):
    run(20)
    make_old(run(100, without))
    assert list(export().items()) == [("20", "converted"), ("100", "waiting")]
    assert convert("run").outcome.manifest.source.iteration == 20
    run(100)
    assert export() == {"20": "up to date", "100": "converted"}
    assert (tmp_path / "out/checkpoint-100/tokenizer.json").is_file()


def test_a_first_step_waits_while_it_is_cut_short_and_fresh(run):
    step = cut_short(run(5, ("trainer_state*",)))
    assert export() == {"5": "waiting"}
    assert convert("run").status == convert(step).status == "waiting"
    make_old(step)
    assert export() == {"5": "failed"}
    assert "Download or copy it again" in str(convert("run").error)


def test_a_first_step_of_trainer_waits_for_its_state_while_it_is_fresh(run):
    step = run(5, ("trainer_state*",))
    (step / "training_args.bin").touch()
    assert export() == {"5": "waiting"}
    make_old(step)
    assert export() == {"5": "converted"}


def test_a_finished_step_that_is_damaged_fails(run):
    cut_short(run(5))
    assert export() == {"5": "failed"}


def test_steps_that_never_have_a_sign_convert(run):
    run(1, ("trainer_state*",)), run(2, ("trainer_state*",))
    last = run(3, ("trainer_state*", "token*"))
    assert export() == {"1": "converted", "2": "converted", "3": "waiting"}
    assert convert(last).status == "waiting"
    make_old(last)
    assert convert(last).status == "converted"  # since the user named it


def test_a_mistake_is_not_taken_for_a_step_that_must_wait(run):
    run(5, ("trainer_state*",))
    assert export(**{"target": "megatron", "target.tp": 7}) == {"5": "failed"}


def test_a_step_that_gains_files_meanwhile_is_not_published(run, tmp_path, after_writing):
    step = run(5, ("token*", "trainer_state*"))
    after_writing(lambda _: shutil.copy(tmp_path / "whole/tokenizer.json", step))
    assert export() == {"5": "waiting"} and not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("when", ["load", "check_source", "save", "seal", "reopen", "verify"])
def test_a_step_that_is_deleted_meanwhile_is_gone(run, tmp_path, monkeypatch, when):
    first, _, step = run(20), run(100), getattr(steps, when)

    def delete_then_go_on(*arguments):
        shutil.rmtree(first, ignore_errors=True)
        return step(*arguments)

    monkeypatch.setattr(steps, when, delete_then_go_on)
    assert export() == {"20": "gone", "100": "converted"}
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["checkpoint-100"]


@pytest.mark.parametrize(
    ("tracker", "step"),
    [("latest_checkpointed_iteration.txt", "global_step_{}/actor"), ("latest", "global_step{}")],
)
def test_verl_and_deepspeed_go_by_their_trackers(tmp_path, hf_model, tracker, step):
    for number in (1, 2):
        shutil.copytree(hf_model(), tmp_path / step.format(number))
    (tmp_path / tracker).write_text("1" if "actor" in step else "global_step1")
    waits = [readiness.is_unfinished(Place(tmp_path, step.format(number))) for number in (1, 2)]
    assert waits == [False, True]


def test_newest_counts_finished_steps(run, tmp_path):
    run(5), run(20), run(100), run(1000, ("trainer_state*",))
    assert list(export(newest=2).items()) == [
        ("20", "converted"),
        ("100", "converted"),
        ("1000", "waiting"),
    ]
    shutil.rmtree(tmp_path / "out/checkpoint-20")
    assert export(newest=1) == {"100": "up to date", "1000": "waiting"}
    with pytest.raises(ckptflow.CkptflowError, match="newest must be"):
        export(newest=0)
