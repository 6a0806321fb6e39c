"""hooks.on_success and hooks.on_failure, and the other parts of a scheduled export."""

import json
import sys

import psutil
import pytest

import ckptflow
from ckptflow.base import errors
from flows.cli import config
from tests import support
from tests.checks.test_divergence import diverge
from tests.flows.harness import eventually, is_gone, manifest

SECRET = "hunter2hunter2"
# It records its input, repeats its arguments, and fails while there is a file called "refuse".
HOOK = """
import json, os, sys
with open(sys.argv[1], "a") as calls:
    print(json.dumps(json.load(sys.stdin)), file=calls)
print("The hook was given", *sys.argv[2:])
sys.exit(os.path.exists("refuse"))
"""


def hook(shell, record="calls"):
    (shell.folder / "hook.py").write_text(HOOK)
    return [sys.executable, "hook.py", record, f"--token={SECRET}", "$(id);"]


def keys_for(shell):
    success, failure = (",".join(hook(shell, record)) for record in ("calls", "failures"))
    return f"hooks.on_success=[{success}]", f"hooks.on_failure=[{failure}]"


def calls(shell, record="calls"):
    path = shell.folder / record
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def assert_secret_is_nowhere(shell, history):
    runs = history.flow_runs()
    stored = [runs, history.ask("deployments")]
    stored += [
        history.of(kind, run) for run in runs[:8] for kind in ("logs", "artifacts", "task_runs")
    ]
    assert SECRET not in json.dumps(stored)
    files = [
        *shell.folder.rglob("*.log"),
        *shell.folder.rglob("conversion.json"),
        *shell.home.glob("prefect.db*"),
    ]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.flows
@pytest.mark.parametrize("recorded", [True, False])
def test_the_success_hook_runs_until_it_has_succeeded_once(shell, history, recorded):
    job = ("convert", "model", "out", *keys_for(shell), f"history={recorded}")
    (shell.folder / "refuse").touch()
    failed = shell.json(*job, status=1)
    assert (failed["status"], failed["error"]["kind"], failed["error"]["retryable"]) == (
        "failed",
        "hook",
        True,
    )
    assert ckptflow.verify(shell.folder / "out")
    assert [call["error"]["kind"] for call in calls(shell, "failures")] == ["hook"]
    if recorded:
        assert history.states(history.latest(), "on_failure")["on_success"] == "Failed"
    (shell.folder / "refuse").unlink()
    shown = shell.run(*job).stderr
    if recorded:
        assert history.states(history.latest(), "on_success")["on_success"] == "Completed"
        shown = history.story(history.latest())
        assert_secret_is_nowhere(shell, history)
    assert "The hook was given *** $(id);" in shown
    shell.run(*job)
    seen = [(call["status"], call["output"]) for call in calls(shell)]
    assert seen == [(status, str(shell.folder / "out")) for status in ("converted", "up to date")]


@pytest.mark.flows
def test_the_failure_hook_hears_of_a_mistake_and_of_nan(shell, history):
    diverge(shell.folder / "diverged")
    shell.error("convert", "model", "target=megatron", "target.tp=7", *keys_for(shell))
    shell.error("convert", "diverged", "source.on_nan=fail", *keys_for(shell))
    assert history.states(history.latest(), "on_failure")["on_failure"] == "Completed"
    first, second = (call["error"]["message"] for call in calls(shell, "failures"))
    assert "Valid sizes" in first and "layers.1.k" in second and not calls(shell)
    assert "layers.1.k (3,072 NaN)" in shell.run("convert", "diverged").stdout
    assert "warning:nan" in history.latest()["tags"] and "layers.1.k" in history.story(
        history.latest()
    )
    assert "layers.1.k (3,072 NaN)" in shell.run("inspect", "diverged", "--fingerprint").stdout
    assert "B: Values are NaN" in shell.run("diff", "model", "diverged", status=1).stdout


def test_a_hook_is_killed_with_its_children_at_the_time_limit(alone):
    slow = "hooks.on_success=[sh,-c,'sleep 600 & echo $! > child; wait']"
    error = alone.error("convert", "model", "out", slow, "hooks.timeout=1", "history=false")
    assert "was killed after hooks.timeout=1 s" in error
    child = int((alone.folder / "child").read_text())
    eventually(lambda: not psutil.pid_exists(child) or is_gone(psutil.Process(child)))
    absent = alone.error("convert", "model", "out", f"hooks.on_success=[{SECRET}]", "history=false")
    assert "cannot be started" in absent and SECRET not in absent


def test_replay_runs_no_hook_from_a_manifest(alone):
    out = ckptflow.convert(alone.folder / "model", alone.folder / "out").path
    planted = {"on_success": hook(alone)}
    recorded = manifest(out)["config"] | {"hooks": planted, "hooks.on_success": hook(alone)}
    recorded["source"]["hooks"] = planted
    support.edit_json(out / "conversion.json", config=recorded)
    alone.run("replay", "out", "output.path=again", "history=false")
    assert not calls(alone)


@pytest.mark.parametrize("value", [SECRET, f"[a,[{SECRET}]]", f"[{SECRET}", f"{{a: {SECRET}}}"])
def test_a_mistyped_hook_is_not_quoted(value):
    with pytest.raises(ckptflow.CkptflowError, match="must be a list of arguments") as caught:
        config.compose([f"hooks.on_success={value}"])
    assert SECRET not in str(caught.value)


def test_a_hooks_arguments_stay_as_typed(monkeypatch):
    monkeypatch.setenv("TOKEN", "a,b")
    typed = "hooks.on_success=[up, 007, true, --to=s3://b/x, '${HOME}', 'x=${oc.env:TOKEN}']"
    expected = ["up", "007", "true", "--to=s3://b/x", "${HOME}", "x=a,b"]
    assert config.compose([typed])["hooks"]["on_success"] == expected


def test_errors_have_the_kind_and_retryable_of_the_json(hf_model, tmp_path):
    with pytest.raises(ckptflow.CkptflowError) as caught:
        ckptflow.convert(hf_model(), tmp_path / "out", "megatron", tp=7)
    assert (caught.value.kind, caught.value.retryable) == ("input", False)
    assert (errors.BusyError().kind, errors.BusyError().retryable) == ("busy", True)


def test_verify_allows_extra_files_that_no_loader_reads(alone):
    out = ckptflow.convert(alone.folder / "model", alone.folder / "out").path
    (out / "README.md").write_text("# A model card")
    (out / "eval").mkdir()
    (out / "eval/config.json").write_text("{}")
    assert not ckptflow.verify(out)
    assert alone.json("verify", "out", "--allow-extra")["extra"] == [
        "README.md",
        "eval/config.json",
    ]
    (out / "eval/notes.txt").write_bytes((out / support.WEIGHTS).read_bytes())
    (out / "chat_template.jinja").write_text("{{ messages }}")
    assert ckptflow.verify(out, allow_extra=True).problems == [
        "chat_template.jinja was added, and loaders read it",
        "eval/notes.txt was added, and holds tensors",
    ]


def test_the_commands_that_people_try_first(alone):
    done = alone.json("convert", "model", "exports/lr=3", "target=meta", "history=false")
    assert done["output"] == str(alone.folder / "exports/lr=3")
    assert "not of the form KEY=VALUE" in alone.error("convert", "model", "a", "b")
    (alone.folder / "mine.yaml").write_text("jobs: [{source.path: model, output.path: out}]")
    assert alone.json("batch", "mine.yaml", "history=false")["summary"] == "1 converted"
    assert "no batch file absent.yaml" in alone.error("batch", "absent.yaml")
    (alone.folder / "run/checkpoint-1").mkdir(parents=True)
    waiting = alone.json("convert", "run", "history=false", status=1)
    assert (waiting["status"], waiting["error"]["retryable"]) == ("waiting", True)


def test_help_lists_every_key(alone):
    words = set(alone.run("convert", "--help").stdout.replace("=", " ").replace(",", " ").split())
    keys = [key.removeprefix("model.") for key in config.all_keys() if ".override" not in key]
    assert [key for key in [*keys, "source.override.KEY"] if key not in words] == []
