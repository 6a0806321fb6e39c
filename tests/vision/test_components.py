"""source.from_base, and components in inspect, diff and verify=logits."""

import shutil

import pytest

import ckptflow
from tests import models, support, vision_models
from tests.flows.harness import Shell
from tests.vision_models import assert_same_model

pytestmark = pytest.mark.families


def trained_alone(hf, tmp_path, skip=("vision",)):
    """The text model in Megatron, with nothing that tells of the rest."""
    run = ckptflow.convert(hf, tmp_path / "run", "megatron", tp=2, skip=skip).path
    support.as_foreign(run)
    return run


@pytest.mark.parametrize("name", vision_models.MODELS)
def test_the_bases_encoder_goes_around_a_trained_text_model(name, vision_model, tmp_path):
    base, trained = vision_model(name), vision_models.save(name, tmp_path / "trained", seed=1)
    run = trained_alone(trained, tmp_path)
    output = ckptflow.convert(run, tmp_path / "out", base=base, from_base=["vision"])
    assert output.manifest["computed"]["from_base_path"] == str(base)
    of_text = {"text": trained}
    for component in ckptflow.open_checkpoint(base).components:
        changes = ckptflow.diff(of_text.get(component, base), output.path).components
        assert {each.name: each.changed for each in changes}[component] == 0
    assert vision_models.logits(output.path).isfinite().all()


@pytest.mark.parametrize("name", ["qwen3_5_moe_mtp", "glm4v_moe_mtp"])
def test_vision_and_mtp_together(name, vision_model, tmp_path):
    hf, both = vision_model(name), ["vision", "mtp"]
    run = trained_alone(hf, tmp_path, both)
    output = support.convert(run, tmp_path, "swift", "hf", base=hf, from_base=both, verify="logits")
    assert_same_model(output, hf)


@pytest.mark.parametrize("name", ["deepseek_v3_mtp", "qwen3_next_mtp"])
def test_mtp_of_a_text_model(name, hf_model, tmp_path):
    hf = hf_model(name)
    run = trained_alone(hf, tmp_path, ["mtp"])
    output = ckptflow.convert(run, tmp_path / "out", base=hf, from_base=["mtp"]).path
    models.assert_same_tensors(models.saved_tensors(output), models.saved_tensors(hf))


def test_without_it_the_absent_components_are_named(vision_model, tmp_path):
    hf = vision_model("qwen3_5_mtp")
    run = trained_alone(hf, tmp_path, ["vision", "mtp"])
    warnings = " ".join(ckptflow.convert(run, tmp_path / "a", base=hf).manifest["warnings"])
    assert "source.from_base=[vision]" in warnings
    assert "source.from_base=[mtp]" in warnings
    on_purpose = ckptflow.convert(run, tmp_path / "b", base=hf, skip=["vision", "mtp"])
    assert "from_base" not in " ".join(on_purpose.manifest["warnings"])


def test_an_encoder_can_be_replaced(vision_model, tmp_path):
    base = vision_model("qwen3_vl")
    trained = vision_models.save("qwen3_vl", tmp_path / "trained", seed=1)
    keys = {"base": base, "from_base": ["vision"]}
    assert "also set source.skip=[vision]" in support.refusal(trained, tmp_path, **keys)
    output = ckptflow.convert(trained, tmp_path / "out", skip=["vision"], **keys).path
    changed = {each.name: bool(each.changed) for each in ckptflow.diff(base, output).components}
    assert changed == {"text": True, "vision": False, "projector": False, "deepstack": False}


def test_what_from_base_cannot_do_is_refused(vision_model, hf_model, tmp_path):
    hf = vision_model("qwen3_vl")
    text = ckptflow.convert(hf, tmp_path / "text", skip=["vision"]).path

    def refusal(source=text, from_base=("vision",), **keys):
        return support.refusal(source, tmp_path, from_base=from_base, **keys)

    assert "needs source.base" in refusal()
    assert "does not have the vision encoder" in refusal(base=shutil.copytree(text, tmp_path / "b"))
    assert "does not have MTP" in refusal(base=hf, from_base=["mtp"])
    assert "needs the weights" in refusal(base=support.with_config(hf, tmp_path / "config"))
    assert "source.from_base" in refusal(base=hf, from_base=["audio"])
    assert "source.base" in refusal(hf_model("llama"), base=hf)
    with pytest.raises(ckptflow.CkptflowError, match="source"):
        ckptflow.convert(text, hf / "out", base=hf, from_base=["vision"])
    assert not (hf / "out").exists()


def test_a_changed_base_makes_the_output_stale(vision_model, tmp_path):
    base = shutil.copytree(vision_model("qwen3_vl"), tmp_path / "base")
    run, keys = trained_alone(base, tmp_path), {"base": base, "from_base": ["vision"]}
    ckptflow.convert(run, tmp_path / "out", **keys)
    assert ckptflow.convert(run, tmp_path / "out", **keys).up_to_date
    key = "model.visual.pos_embed.weight"
    support.edit_weights(base / support.WEIGHTS, lambda weights: weights[key].add_(1))
    with pytest.raises(ckptflow.CkptflowError, match="overwrite"):
        ckptflow.convert(run, tmp_path / "out", **keys)


def test_diff_compares_the_settings_of_encoders(vision_model, tmp_path):
    other = vision_models.save("qwen3_vl", tmp_path / "other", vision={"num_heads": 2})
    result = ckptflow.diff(vision_model("qwen3_vl"), other)
    assert not result.same
    assert result.fields == {"vision_heads": (4, 2)}


def test_the_commands_speak_of_components(vision_model, tmp_path):
    shell, hf = Shell(tmp_path, tmp_path / "prefect"), vision_model("qwen3_5_mtp")
    report = shell.json("inspect", hf)
    assert list(report["components"]) == ["text", "mtp", "vision", "projector"]
    assert sum(each["parameters"] for each in report["components"].values()) == report["parameters"]
    assert report["stacks"] == ["bridge", "verl", "swift", "slime"]
    job = ("convert", "history=false", "verify=logits")
    printed = shell.run(*job, f"source.path={hf}", "target=swift", "output.path=a").stdout
    assert "components run: text, mtp; not run: vision, projector" in printed
    assert f"--mcore_model {tmp_path / 'a'}" in printed
    shell.run(*job, "source.path=a", "source.skip=[vision]", "output.path=text")
    assert "vision: only in A" in shell.run("diff", "a", "text", status=1).stdout
    keys = (f"source.base={hf}", "source.from_base=[vision]")
    printed = shell.run(*job, "source.path=text", *keys, "output.path=b").stdout
    assert f"with vision from {hf}" in printed
    shell.run("replay", "b", "output.path=c", "history=false")
    assert shell.json("diff", hf, "c")["same"]
