import json
import math
import os
import pty
import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

import ckptflow
from ckptflow import api
from ckptflow.source.settings import Source
from tests import models, support
from tests.flows.harness import ROOT, free_port, manifest, sums

SEVEN = {"load", "rename", "permute_heads", "split_tp", "save", "checksum", "verify"}


def test_the_main_job_on_a_sample(shell, history):
    assert "random" in shell.run("sample", "model=tiny").stdout
    done = shell.run("convert", "model=tiny", "target=megatron_tp4")
    output = shell.folder / "outputs/tiny/megatron_tp4"
    for expected in ("verified: 39 tensors", "random", "--norm-epsilon 3e-05", f"--load {output}"):
        assert expected in done.stdout
    assert "Finished in state" not in done.stdout + done.stderr
    assert "Verdict: verified" in next(shell.folder.glob("outputs/logs/*.log")).read_text()
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=output, check=True)
    assert [path.name for path in output.parent.iterdir()] == ["megatron_tp4"]
    record = manifest(output)
    assert (record["format_version"], record["config"]["target"]["tp"]) == (1, 4)
    assert record["verification"]["verdict"] == "verified"

    run = history.latest()
    assert run["name"] == "tiny to megatron_tp4"
    assert set(run["tags"]) == {"model:tiny", "target:megatron_tp4", "run:tiny", "verdict:verified"}
    assert f"{history.url}/v2/runs/flow-run/{run['id']}" in done.stdout
    states = history.states(run)
    assert {name.partition("-")[0] for name in states} >= SEVEN
    assert set(states.values()) == {"Completed"}
    keys = {artifact["key"] for artifact in history.of("artifacts", run)}
    assert keys >= {"summary", "name-mapping", "files", "verification", "save-progress", "ranks"}

    ckptflow.convert(shell.folder / "checkpoints/tiny", shell.folder / "again", "megatron", tp=4)
    assert sums(shell.folder / "again") == sums(output)


def test_a_rerun_is_cached_and_reads_no_weights(shell, history):
    command = ("convert", "source.path=model", "target=megatron_tp2")
    shell.run(*command)
    assert "up to date" in shell.run(*command, fault=("unreadable", 0)).stdout
    assert history.states(history.latest()) == dict.fromkeys(SEVEN, "Cached")

    shell.run("convert", "source.path=model", "target=meta")
    states = history.states(history.latest())
    assert (states["load"], states["rename"], states["split_tp"]) == (
        "Cached",
        "Cached",
        "Completed",
    )

    stronger = shell.run(*command, "verify=logits").stdout
    assert "up to date" in stronger and "same forward pass" in stronger
    assert (
        manifest(shell.folder / "outputs/model/megatron_tp2")["verification"]["level"] == "logits"
    )


@pytest.mark.flows
def test_a_cache_hit_is_never_trusted_over_the_disk(shell):
    command = ("convert", "source.path=model", "target=meta", "output.path=out")
    shell.run(*command)
    output, expected = shell.folder / "out", sums(shell.folder / "out")
    (output / "consolidated.00.pth").unlink()
    assert "up to date" not in shell.run(*command).stdout
    assert sums(output) == expected

    weights = shell.folder / "model/model.safetensors"
    before = weights.stat()
    models.decoder("llama", seed=1).save_pretrained(shell.folder / "model")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights.stat().st_size == before.st_size
    assert "output.overwrite=true" in shell.error(*command)
    shell.run(*command, "output.overwrite=true")
    assert ckptflow.diff(shell.folder / "model", output).same


@pytest.mark.flows
def test_multirun_goes_on_past_a_failure(shell):
    sweep = ("--multirun", "source.path=model", "target=megatron_tp2,megatron_tp8,megatron_tp4")
    done = shell.run("convert", *sweep, status=1)
    tally, _, *rows = done.stdout.splitlines()[-5:]
    assert "Valid sizes" in done.stderr and tally == "1 failed, 2 converted"
    assert [row.split()[2] for row in rows] == ["verified", "FAILED:", "verified"]
    made = {path.name for path in (shell.folder / "outputs/model").iterdir()}
    assert made == {"megatron_tp2", "megatron_tp4"}


def test_paths_need_no_quoting(shell):
    name = "~step=100, (neu) [模型] ${x} {y}"
    (shell.folder / "model").rename(shell.folder / name)
    shell.run("convert", f"source.path=./{name}", "output.path=~/out=1,2", HOME=str(shell.folder))
    assert ckptflow.diff(shell.folder / name, shell.folder / "out=1,2").same


def test_names_stay_text_and_no_token_is_recorded(shell, history):
    token, name = "hf_" + "s3cret" * 6, "[red]<b>|`x`\x1b[2J__w__"
    save_file({name: torch.tensor([1e30])}, shell.folder / "odd.safetensors")
    command = ("convert", "source.path=odd.safetensors")
    error = shell.error(*command, "target.dtype=float16", HF_TOKEN=token)
    assert "[red]<b>|`x`\\x1b[2J__w__ holds 1e+30" in error and "\x1b" not in error
    shell.run(*command, HF_TOKEN=token)
    run = history.latest()
    artifacts = {each["key"]: each["data"] for each in history.of("artifacts", run)}
    assert "`` [red]<b>|`x`\\x1b[2J__w__ [1] x1 ``" in artifacts["name-mapping"]
    stored = [*shell.folder.glob("outputs/**/*.*"), *shell.home.rglob("prefect.db*")]
    assert len(stored) > 4
    assert not any(token.encode() in path.read_bytes() for path in stored if path.is_file())


@pytest.mark.flows
def test_a_hub_source_is_pinned_to_its_commit(shell, history):
    shell.run("convert", "model=smollm2_135m", "target=megatron", "target.tp=3")
    output = shell.folder / "outputs/smollm2_135m/megatron_tp3"
    pinned = manifest(output)["source"]["hub"]
    assert re.fullmatch(r"hf://HuggingFaceTB/SmolLM2-135M-Instruct@[0-9a-f]{40}", pinned)
    assert (output / "tokenizer.json").is_file()
    assert history.states(history.latest())["fetch"] == "Completed"


def test_a_terminal_gets_a_bar(alone):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "flows.sample", "model=tiny"]
    env = alone.env | {"TERM": "xterm", "COLUMNS": "100"}
    subprocess.run(
        command, cwd=alone.folder, env=env, stderr=theirs, stdout=subprocess.DEVNULL, check=True
    )
    shown = os.read(ours, 1 << 16).decode()
    assert "━" in shown and "MB" in shown


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("model=llama13b", ["checkpoints/llama13b", "source.path=", "flows.sample model=llama13b"]),
        ("", ["source.path=PATH"]),
        ("source.path=nowhere", ["nowhere does not exist"]),
        ("source.path=some-org/some-model", ["write hf://some-org/some-model"]),
        ("source.path=model target.pt=2", ["no key target.pt", "Did you mean"]),
        ("source.path=model target=megatrn", ["Did you mean megatron?"]),
        ("source.path=model target=megatron target.tp=two", ["'two'", "target.tp"]),
        ("source.path=model target=megatron target.tp=5", ["Valid sizes: 1, 2, 4."]),
        ("source.path=model target=megatron target.pp=3", ["Valid sizes: 1, 2, 4."]),
        ("source.path=model target.tp=2", ["target=hf has no target.tp"]),
        ("source.path=model target.shards=0", ["1 or more"]),
        ("source.path=model verify=all", ["none, exact, load, logits"]),
        ("source.path=model model=llama13b", ["hidden_size is 96 in the files and 5120"]),
        ("source.path=model output.path=model/out", ["overlaps the source"]),
        ("source.path=model target=a,b", ["--multirun"]),
        ("model out extra", ["'extra' is not of the form KEY=VALUE"]),
    ],
)
def test_mistakes_are_named_and_write_only_a_log(shell, arguments, expected):
    error = shell.error("convert", *arguments.split())
    assert all(text in error for text in expected), error
    assert {path.name for path in shell.folder.iterdir()} <= {"model", "outputs"}
    assert {path.name for path in shell.folder.glob("outputs/*")} <= {"logs"}


def test_a_dry_run_writes_nothing_and_imports_neither_torch_nor_prefect(alone):
    arguments = ("source.path=model", "target=megatron_tp4", "dry_run=true")
    done = alone.run("convert", *arguments, PYTHONPROFILEIMPORTTIME="1")
    assert "release/mp_rank_03/model_optim_rng.pt" in done.stdout and "needed" in done.stdout
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "hydra" in imported and not imported & {"torch", "prefect"}
    assert [path.name for path in alone.folder.iterdir()] == ["model"]


def test_help_lists_every_target(alone):
    text = alone.run("convert", "--help").stdout
    assert all(path.stem in text for path in ROOT.glob("conf/target/*.yaml"))


def test_inspect_verify_and_diff_need_no_server(alone):
    output = ckptflow.convert(
        alone.folder / "model", alone.folder / "out", "megatron", tp=2, pp=2
    ).path
    found = json.loads(alone.run("inspect", "out", "--json", "--fingerprint").stdout)
    assert (found["layout"], found["family"]) == ("megatron", "decoder")
    assert found["parallel"] == {"tp": 2, "pp": 2, "vpp": 1, "ep": 1}
    assert found["valid_tp"]["megatron"] == [1, 2, 4]
    assert found["fingerprint"] == manifest(output)["verification"]["source_fingerprint"]
    assert "num_kv_heads=4" in alone.run("inspect", "model").stdout
    assert "intact" in alone.run("verify", "out").stdout
    assert "same model" in alone.run("diff", "model", "out").stdout

    ckptflow.convert(output, alone.folder / "half", dtype="float16")
    assert "a mere dtype cast" in alone.run("diff", "model", "half", status=1).stdout
    assert "does not exist" in alone.error("diff", "model", "nowhere", status=2)
    assert "in model.num_heads" in alone.error("inspect", "model", "model.num_heads=6", status=2)
    (output / "latest_checkpointed_iteration.txt").write_text("7")
    assert "latest_checkpointed_iteration.txt does not match" in alone.error("verify", "out")
    assert "no conversion.json" in alone.error("verify", "model", status=2)
    assert not alone.home.exists()


@pytest.mark.flows
def test_a_server_with_a_password_is_used_only_with_that_password(alone):
    job = ("convert", "source.path=model", "output.path=out")
    alone.env["PREFECT_SERVER_API_AUTH_STRING"] = "user:right"
    assert "PREFECT_API_AUTH_STRING" in alone.error("ui", f"port={free_port()}")
    alone.env["PREFECT_API_AUTH_STRING"] = "user:right"
    with alone.serving("ui"):
        assert "HTTP 401" in alone.error(*job, PREFECT_API_AUTH_STRING="user:wrong")
        assert not (alone.folder / "out").exists()
        assert "verified" in alone.run(*job).stdout


def test_a_server_that_is_down_is_named(alone):
    url = f"http://127.0.0.1:{free_port()}/api"
    error = alone.error("convert", "source.path=model", PREFECT_API_URL=url)
    assert f"{url} does not answer" in error


def test_infinity_in_a_config_survives_the_tasks(shell):
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8}
    config = transformers.Mamba2Config(vocab_size=64, num_hidden_layers=1, **sizes)
    transformers.Mamba2ForCausalLM(config).save_pretrained(shell.folder / "mamba")
    support.edit_json(shell.folder / "mamba/config.json", time_step_limit=[0.0, math.inf])
    command = ("convert", "source.path=mamba", "output.path=out")
    shell.run(*command)
    assert support.config_of(shell.folder / "out")["time_step_limit"] == [0.0, math.inf]
    assert "up to date" in shell.run(*command).stdout


@pytest.mark.flows
def test_a_base_assumptions_and_the_checks_of_the_source_reach_the_command(shell):
    run = support.as_trained(shell.folder / "model", shell.folder / "run", drop=["args"])
    model_settings = ("model.num_heads=12", "model.norm_eps=3e-4", "model.rope_theta=5e4")
    told = shell.run("convert", "source.path=run", "model.vocab_size=116", *model_settings).stdout
    assert "bit-identical to the source, assuming no RoPE scaling" in told
    command = ("convert", "source.path=run", "source.base=model", "output.path=out")
    assert "assuming" not in shell.run(*command).stdout
    assert "same model" in shell.run("diff", "run", "out", "source.base=model").stdout
    assert "there is no" in shell.error(*command, "source.checklist=true")
    model = api.read_model(Source(path=str(run), base=str(shell.folder / "model")))
    support.flip_lowest_bit(model.tensors["final_norm"])
    assert "do not match their CRC" in shell.error(*command, "output.path=other")


def test_a_fault_of_ours_says_so(alone):
    with alone.start("convert", "source.path=model", fault=("bug", 0)) as process:
        message = process.communicate(timeout=400)[1]
    assert process.returncode == 1
    assert "This is a fault in ckptflow, not in your files." in message
    assert "damaged" not in message
