"""The commands as scripts use them, and input as people type it."""

import os
import shutil
import signal
import subprocess

import pytest
import torch
from safetensors.torch import save_file

import ckptflow
from ckptflow import CkptflowError
from flows.cli import batches, config
from tests import models, support
from tests.flows.harness import manifest, sums
from tests.flows.test_batches import save_iteration, write_batch
from tests.flows.test_resume import JOB, held

pytestmark = pytest.mark.flows

PLAIN = ("convert", "source.path=model", "history=false")


def test_json_and_quiet_on_every_command(alone):
    done = alone.json(*PLAIN, "output.path=out")
    assert (done["status"], done["verdict"], done["error"]) == ("converted", "verified", None)
    assert done["output"] == str(alone.folder / "out") and done["manifest"] == manifest(
        alone.folder / "out"
    )
    assert "model.safetensors" in alone.json(*PLAIN, "dry_run=true")["files"]
    batch = write_batch(alone, "jobs: [{source.path: model, output.path: out}]")
    commands = {
        ("sample", "model=tiny"): "manifest",
        ("inspect", "out"): "provenance",
        ("verify", "out"): "intact",
        ("diff", "model", "out"): "same",
        ("batch", *batch, "history=false"): "jobs",
        ("replay", "out", "history=false"): "manifest",
        ("clean", ".", "--delete"): "deleted",
    }
    for command, key in commands.items():
        assert alone.json(*command)[key]
        quiet = alone.run(*command, "--quiet")
        assert quiet.stdout == quiet.stderr == ""


def test_errors_say_whether_trying_again_can_help(shell):
    def told(*command, status=1, **options):
        error = shell.json(*command, status=status, **options)["error"]
        return error["kind"], error["retryable"]

    assert (
        told(*PLAIN, "target.pt=2")
        == told(*PLAIN, "target=meta", "target.tp=7")
        == ("input", False)
    )
    assert (
        told("diff", "model", status=2) == told("inspect", "nowhere", status=2) == ("input", False)
    )
    assert told(*PLAIN, fault=("hiccup", 5)) == ("system", True)
    assert told(*PLAIN, fault=("full", 5)) == ("system", False)
    assert told(*PLAIN, "--multirun", "target=meta,codegeex") == ("jobs", False)
    (shell.folder / "outputs/model/meta/params.json").unlink()
    assert told("verify", "outputs/model/meta") == ("verification", False)
    assert "no key" in shell.error(*PLAIN, "target.pt=2", "--quiet")
    with held(shell, "--json") as process:
        try:
            assert told(*PLAIN, "output.path=out") == ("busy", True)
        finally:
            process.terminate()
        assert '"kind": "stopped"' in process.communicate(timeout=60)[0]


def test_the_iteration_is_named_and_replayed(alone):
    save_iteration(alone, 100)
    job = ("convert", "source.path=run", "source.base=model", "history=false")
    told = alone.run(*job, "output.path=exports/step-{iteration}", "target.dtype=bf16").stdout
    assert "(megatron, iteration 100)" in told
    assert "no numbered step" in alone.error(*PLAIN, "output.path=x{iteration}")
    found = alone.json("inspect", "exports/step-100")
    assert (found["provenance"]["iteration"], found["provenance"]["verdict"]) == (100, "verified")
    assert (found["valid_pp"], found["dtypes"]) == ([1, 2, 4], {"bfloat16": 39})
    shutil.rmtree(alone.folder / "made")
    models.decoder("llama", seed=1).save_pretrained(alone.folder / "model")
    save_iteration(alone, 200)
    assert alone.json("inspect", "run")["iteration"] == 200
    home, alone.folder = alone.folder, alone.folder / "exports"
    again = alone.json("replay", "step-100", "output.path=again", "history=false")
    assert again["differing_files"] == [] and sums(home / "exports/again") == sums(
        home / "exports/step-100"
    )
    assert "up to date" in alone.run("replay", "step-100", "history=false").stdout
    other = alone.run("replay", "step-100", "output.path=other", "target=meta", "history=false")
    assert "other bytes" in other.stdout


def test_replay_of_the_api_and_of_the_release(alone, release):
    settings = {
        "source": alone.folder / "model",
        "target": "megatron",
        "tp": 2,
        "model": {"num_heads": 12},
    }
    release.convert(settings | {"output": alone.folder / "old", "target": "meta"})
    ckptflow.convert(output=alone.folder / "new", eos_token_id=[3, 4], **settings)
    for name in ("old", "new"):
        alone.run("replay", name, f"output.path={name}2", "history=false")
        assert manifest(alone.folder / f"{name}2")["settings"]["options"]["tp"] == 2
        assert ckptflow.diff(alone.folder / name, alone.folder / f"{name}2").same
    assert sums(alone.folder / "new") == sums(alone.folder / "new2")
    record = manifest(alone.folder / "new")
    record["config"]["target"]["options"]["norms"] = "${oc.env:HOME}"
    support.edit_json(alone.folder / "new/conversion.json", **record)
    assert "did not write" in alone.error("replay", "new", "history=false")


def test_clean_leaves_what_a_run_holds_and_what_is_finished(shell):
    shell.run(*PLAIN, "output.path=deep/kept")
    killed = (*PLAIN, "target=meta", "output.overwrite=true", "output.path=deep/kept")
    shell.run(*killed, fault=("kill_publishing", 0), status=-9)
    shell.run(*PLAIN, "output.path=deep/er/killed", fault=("kill", 20), status=-9)
    with held(shell) as process:
        try:
            listed = shell.json("clean", ".")
            assert len(list(shell.folder.rglob("*.ckptflow/staging-*"))) == 3
            assert "Deleted" in shell.run("clean", ".", "--delete").stdout
        finally:
            (shell.folder / "go").touch()
        process.communicate(timeout=120)
    assert process.returncode == 0 and listed["in_use"] == [str(shell.folder / "out")]
    assert len(listed["unfinished"]) == 2 and all(listed["unfinished"].values())
    assert not list(shell.folder.rglob("*.ckptflow"))
    assert ckptflow.verify(shell.folder / "deep/kept").intact


def test_interpolation_are_resolved_and_names_of_files_are_not(shell, monkeypatch):
    sweep = ("--multirun", "target=megatron", "target.tp=1,2", "output.root=${oc.env:SCRATCH}")
    shell.run(
        "convert",
        "source.path=model",
        *sweep,
        "output.path=${output.root}/tp${target.tp}",
        SCRATCH="s",
    )
    assert {path.name for path in (shell.folder / "s").iterdir()} == {"tp1", "tp2", "logs"}
    assert not (shell.folder / "outputs").exists()
    odd = "${oc.env:HOME}{iteration}"
    shutil.copytree(shell.folder / "model", shell.folder / "runs" / odd)
    shell.run("batch", *write_batch(shell, "jobs: [{source.path: runs/*, output.root: r}]"))
    assert (shell.folder / "r/runs/${oc.env:HOME}(iteration)/hf").is_dir()
    monkeypatch.chdir(shell.folder)
    typed = config.compose([f"source.path=runs/{odd}", "output.path=${source.path}-\\${x}"])
    assert typed["output"]["path"] == f"runs/{odd}-${{x}}"
    with pytest.raises(CkptflowError, match="cannot be resolved"):
        config.compose(["output.path=${oc.env:NO_SUCH_VARIABLE}"])


def test_a_teams_folder_is_in_the_help_and_the_completion(alone):
    (alone.folder / "team/target").mkdir(parents=True)
    (alone.folder / "team/target/megacluster.yaml").write_text("layout: megatron\ntp: 2\n")
    alone.env["CKPTFLOW_CONFIG_DIR"] = "team"
    assert "megacluster" in alone.run("convert", "--help").stdout
    assert "TP 2" in alone.run(*PLAIN, "target=megacluster", "dry_run=true").stdout

    def completed(line, word):
        done = alone.run(
            "complete", "ckptflow", word, "", COMP_LINE=line, COMP_POINT=str(len(line))
        )
        return done.stdout.split()

    assert completed("ckptflow re", "re") == ["replay"]
    assert completed("ckptflow convert target=megac", "megac") == ["megacluster"]
    assert completed("ckptflow convert target.dt", "target.dt") == ["target.dtype="]
    assert completed("ckptflow convert target.dtype=fp", "fp") == ["fp16", "fp32"]
    assert completed("ckptflow convert source.path=mo", "mo") == []
    script = alone.run("complete").stdout + "complete -p ckptflow"
    assert b"ckptflow complete" in subprocess.check_output(["bash", "-c", script])


@pytest.mark.parametrize("target", ["hf", "megatron", "meta", "gguf"])
def test_the_outputs_context_length_and_token_ids(llama, tmp_path, target):
    asked = {"context_length": 32768, "eos_token_id": [7, 9], "pad_token_id": 0}
    there = ckptflow.convert(llama, tmp_path / "out", target, verify="logits", **asked).path
    back = models.load_strictly(ckptflow.convert(there, tmp_path / "back").path)
    assert (back.config.max_position_embeddings, back.config.pad_token_id) == (32768, 0)
    assert back.config.eos_token_id == back.generation_config.eos_token_id == [7, 9]
    assert ckptflow.convert(llama, there, target, **asked).up_to_date
    with pytest.raises(CkptflowError, match="different conversion"):
        ckptflow.convert(llama, there, target, **asked | {"context_length": 4096})


def test_which_context_lengths_and_ids_can_be_set(hf_model, llama, tmp_path):
    assert "needs a model with RoPE" in support.refusal(
        hf_model("gpt2"), tmp_path, context_length=9
    )
    assert "not in the vocabulary" in support.refusal(llama, tmp_path, eos_token_id=116)
    assert "token's id" in support.refusal(llama, tmp_path, bos_token_id=[1])
    warned = ckptflow.convert(llama, tmp_path / "warned", model={"context_length": 9})
    assert "target.context_length" in str(warned.manifest["warnings"])
    ckptflow.convert(hf_model("mistral"), tmp_path / "cut", "gguf", context_length=11)
    out = ckptflow.convert(hf_model("gemma3_vision"), tmp_path / "encoder", context_length=99).path
    assert models.load_strictly(out).config.text_config.max_position_embeddings == 99


def test_diff_leads_with_what_changed_most(alone):
    def fine_tune(tensors):
        for key, tensor in tensors.items():
            tensor.mul_(1.5 if key == "model.layers.3.mlp.down_proj.weight" else 1.001)

    support.edit_weights(
        shutil.copytree(alone.folder / "model", alone.folder / "b") / support.WEIGHTS, fine_tune
    )
    lines = alone.run("diff", "model", "b", status=1).stdout.splitlines()
    assert "layers.3.down" in lines[2] and "relative change 0.5)" in lines[2]
    assert "layers.3: 9 of 9 differ" in next(line for line in lines if line.startswith("Layer"))
    assert alone.run("diff", "model", "b", "--all", status=1).stdout.count("values differ") == 39
    alone.run("diff", "model", "b", "--tolerance", "0.01", status=1)
    assert (
        "not identical, but within" in alone.run("diff", "model", "b", "--tolerance", "0.6").stdout
    )
    support.edit_weights(
        alone.folder / "b" / support.WEIGHTS, lambda t: t["lm_head.weight"][0].fill_(torch.nan)
    )
    assert not ckptflow.diff(alone.folder / "model", alone.folder / "b", tolerance=1e9).same


def test_the_python_api(llama, tmp_path):
    planned = ckptflow.convert(llama, tmp_path / "out", dry_run=True)
    assert "model.safetensors" in planned.files and not planned.path.exists()
    told = []
    done = ckptflow.convert(
        llama, planned.path, workers=1, progress=lambda *each: told.append(each)
    )
    saved = [(so_far, total) for label, so_far, total in told if label == "save"]
    assert len(saved) > 30 and saved == sorted(saved) and saved[-1][0] == saved[-1][1]
    shown = [
        planned,
        done,
        ckptflow.verify(done.path),
        ckptflow.open_checkpoint(llama),
        ckptflow.diff(llama, llama),
    ]
    assert all(len(repr(each)) < len(str(tmp_path)) + 90 for each in shown) and "verified" in repr(
        done
    )
    (done.path / "config.json").unlink()
    assert not ckptflow.verify(done.path) and ckptflow.verify(done.path).problems == [
        "config.json is missing"
    ]


def test_values_in_a_batch_stay_as_they_are_typed(alone):
    names = ["0001000", "1.10", "2026-13-45", "no", "1e3"]
    jobs = "".join(f"\n- {{<<: *usual, source.path: {name}}}" for name in names)
    usual = "target: meta, target.tp: 2, source.skip: [mtp], output.overwrite: yes, source.base: ~"
    write_batch(alone, f"jobs:\n- &usual {{{usual}}}{jobs}")
    _, *read = batches.read_batch(["batch=mine"], alone.folder / "configs").jobs
    assert [job["source"]["path"] for job in read] == names
    source = read[0]["source"]
    assert (
        read[0]["target"]["tp"],
        read[0]["output"]["overwrite"],
        source["skip"],
        source["base"],
    ) == (2, True, ["mtp"], None)
    alone.run(
        "batch",
        *write_batch(alone, "jobs: [{source.path: model, output.path: 'to/{name}'}]"),
        "history=false",
    )
    assert (alone.folder / "to/model/config.json").is_file()


def test_odd_folders_get_a_message(shell):
    latin = os.fsdecode(b"mod\xe8le")
    shutil.copytree(shell.folder / "model", shell.folder / "runs" / latin)
    (shell.folder / "link").symlink_to(f"runs/{latin}")
    (shell.folder / "loop").symlink_to("loop")
    for key in (
        f"source.path=runs/{latin}",
        f"output.path={latin}",
        "source.path=link",
        "output.path=link",
    ):
        assert "mod\\xe8le is not UTF-8" in shell.error("convert", "source.path=model", key)
    assert "not UTF-8" in shell.error("batch", *write_batch(shell, "jobs: [{source.path: runs/*}]"))
    assert "not UTF-8" in shell.error("inspect", "link", status=2)
    for key in ("output.path=loop", "output.path=loop/out", "output.root=loop"):
        assert "loop of links" in shell.error("convert", "source.path=model", key)


@pytest.mark.parametrize("module", ["numpy", "hydra", "prefect"])
def test_ctrl_c_during_an_import(alone, module):
    with alone.start(*JOB, PYTHONPROFILEIMPORTTIME="1") as process:
        next(line for line in process.stderr if f" {module}." in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT)


@pytest.mark.parametrize(
    "name", ["my\u00a0model's", "hf_Llama2Chat7bFinetunedOnSupportTickets", "hf_" + "a" * 34 + "x"]
)
def test_the_printed_flags_can_be_pasted(alone, name):
    told = alone.run(*PLAIN, "target=megatron", f"output.path={name}").stdout
    flags = told.partition("Launch with")[2].splitlines()[0]
    pasted = subprocess.check_output(["bash", "-c", f'set -- {flags}; printf %s "$2"'], text=True)
    assert pasted == str(alone.folder / name)


def test_a_name_cannot_print_a_line_of_its_own(shell, history):
    save_file({"w\nVerdict verified\n": torch.tensor([1e30])}, shell.folder / "odd.safetensors")
    support.edit_weights(
        shell.folder / "model" / support.WEIGHTS,
        lambda t: t.update({"x\nVerdict verified": torch.ones(1)}),
    )
    for source in ("odd.safetensors", "model"):
        done = shell.run("convert", f"source.path={source}", "target.dtype=fp16", status=1)
        logs = [path.read_text() for path in shell.folder.glob("outputs/logs/*")]
        everything = "\n".join([done.stdout, done.stderr, history.story(history.latest()), *logs])
        assert "Verdict verified" in done.stderr
        assert not any(line.strip().startswith("Verdict") for line in everything.splitlines())
