"""How plugins are loaded and recorded, and what a family from outside can be made of."""

import shutil

import pytest
import torch

import ckptflow
from ckptflow import CkptflowError
from ckptflow.base.errors import MissingPluginError, VerificationError
from ckptflow.families.registry import FAMILIES
from ckptflow.families.validation import list_mistakes
from ckptflow.plugins import load_plugins
from tests import models, support
from tests.plugins import common

ONE_BLOCK_PER_LAYER = common.RENAMED.replace(
    "GatedMlp))", "GatedMlp), choose_blocks=lambda _, n: [GatedMlp if n % 2 else Attention])"
)
# The mistake that a round trip cannot see: all gates come before all ups, whatever the TP.
WRONG_FUSION = """
from ckptflow.plugins import *


class Mlp(GatedMlp):
    megatron = MegatronMapping(
        tensors={
            "mlp.linear_fc1.weight": Rule(("gate", "up"), ROWS),
            "mlp.linear_fc2.weight": Rule("down", COLUMNS),
        },
        input_norm=InputNorm("mlp_norm", "pre_mlp_layernorm", "mlp.linear_fc1"),
        marker="mlp.linear_fc1.weight",
        switch={"swiglu": True},
    )


FAMILY = Family(model_type="mine", hf_class="MineForCausalLM", blocks=(Attention, Mlp))
PLUGIN = Plugin(families=[FAMILY])
"""
EXTRA_NORM = """
from dataclasses import replace

from ckptflow.plugins import *


class Mlp(GatedMlp):
    output_scale: float = 1.0

    TENSORS = GatedMlp.TENSORS | {"inner_norm": TensorSpec("ffn_size")}
    hf = replace(
        GatedMlp.hf,
        tensors={**GatedMlp.hf.tensors, "mlp.inner_norm.weight": "inner_norm"},
        config={**GatedMlp.hf.config, "output_scale": "mlp_multiplier"},
    )
    megatron = replace(
        GatedMlp.megatron,
        tensors={**GatedMlp.megatron.tensors, "mlp.inner_norm.weight": Rule("inner_norm", ROWS)},
        marker="mlp.inner_norm.weight",
        args={"output_scale": "mlp_output_scale"},
    )


FAMILY = Family(model_type="mine", hf_class="MineForCausalLM", blocks=(Attention, Mlp))
PLUGIN = Plugin(families=[FAMILY])
"""


@pytest.mark.parametrize("scale", [1.0, 0.25])
@pytest.mark.parametrize(("target", "split"), [("megatron", {"tp": 2}), ("megatron_dist", {})])
def test_one_more_tensor_and_setting(llama, tmp_path, target, split, scale):
    norms = {f"model.layers.{n}.mlp.inner_norm.weight": torch.arange(168.0) + n for n in range(4)}
    support.edit_weights(llama / support.WEIGHTS, lambda tensors: tensors.update(norms))
    common.rename_class(llama, mlp_multiplier=scale)
    common.load(tmp_path, mine=EXTRA_NORM)
    out = ckptflow.convert(llama, tmp_path / "out", target, **split).path
    back = ckptflow.convert(
        support.as_foreign(out), tmp_path / "back", model={"model_type": "mine"}
    )
    models.assert_same_tensors(models.saved_tensors(back.path), models.saved_tensors(llama))
    assert support.config_of(back.path)["mlp_multiplier"] == scale


def test_a_plugin_lifts_the_refusal_of_an_argument_only_for_its_own_block(llama, tmp_path):
    reads_it = 'args={"output_scale": "qk_l2_norm"}, switch={"my_mlp": True}'
    code = EXTRA_NORM.replace('args={"output_scale": "mlp_output_scale"}', reads_it)
    common.load(tmp_path, mine=code)
    run = support.as_trained(llama, tmp_path / "run", qk_l2_norm=True)
    assert "was trained with qk_l2_norm=True" in support.refusal(run, tmp_path, base=llama)
    norms = {f"model.layers.{n}.mlp.inner_norm.weight": torch.ones(168) for n in range(4)}
    support.edit_weights(llama / support.WEIGHTS, lambda tensors: tensors.update(norms))
    assert ckptflow.convert(
        common.rename_class(llama, mlp_multiplier=2), tmp_path / "out", "megatron"
    )


@pytest.mark.parametrize("target", ["hf", "megatron", "megatron_dist"])
def test_an_output_names_the_plugin_that_it_needs(llama, tmp_path, unload_plugins, target):
    versions = common.load(tmp_path, my_models=common.RENAMED)
    out = ckptflow.convert(common.rename_class(llama), tmp_path / "out", target, verify="logits")
    assert out.manifest["plugins"] == versions
    assert list(versions) == ["my_models"]
    unload_plugins()
    for action in (ckptflow.verify, ckptflow.open_checkpoint):
        with pytest.raises(MissingPluginError, match="the plugin 'my_models'"):
            action(out.path)
    assert "'my_models'" in support.refusal(out.path, tmp_path)


def test_nothing_that_a_checkpoint_names_or_holds_is_imported(llama, tmp_path, monkeypatch):
    out = ckptflow.convert(llama, tmp_path / "out", "megatron").path
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')\n{common.RENAMED}"
    (out / "plugins").mkdir()
    for folder in (out, out / "plugins"):
        (folder / "trap.py").write_text(trap)
    monkeypatch.syspath_prepend(out)
    monkeypatch.chdir(out)
    support.edit_json(out / "ckptflow.json", plugin="trap")
    support.edit_json(out / "conversion.json", plugins={"trap": "1"})
    assert "'trap'" in support.refusal(out, tmp_path)
    assert not ckptflow.verify(out)
    assert not (tmp_path / "ran").exists()


def test_an_output_is_verified_again_when_its_plugin_changes(llama, tmp_path, unload_plugins):
    def convert(code, **more):
        unload_plugins()
        common.load(tmp_path, mine=code)
        return ckptflow.convert(llama, tmp_path / "out", "megatron", tp=2, **more)

    common.rename_class(llama)
    first = convert(WRONG_FUSION)
    commented = convert(WRONG_FUSION + "# a comment")
    assert commented.up_to_date
    assert commented.manifest["plugins"] != first.manifest["plugins"]
    with pytest.raises(VerificationError, match="gate differs"):
        convert(common.RENAMED)
    assert not convert(common.RENAMED, overwrite=True, verify="logits").up_to_date


def test_a_block_with_no_reference_is_refused_by_logits(llama, tmp_path):
    common.load(tmp_path, mine=WRONG_FUSION)
    message = support.refusal(common.rename_class(llama), tmp_path, "megatron", verify="logits")
    assert "cannot run Mlp" in message


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ({"a": "import no_such_module"}, r"plugin a \(.*a.py\) cannot be loaded: ModuleNotFound"),
        ({"a": "def ("}, "SyntaxError"),
        ({"a": "PLUGIN = 1"}, r"must define PLUGIN = Plugin"),
        ({"a": common.RENAMED, "b": common.RENAMED}, "plugins a and b both add"),
        (
            {"a": common.TAPERED.replace("ffn_sizes: tuple[int, ...] = ()", "num_heads: str")},
            "another type",
        ),
        (
            {
                "a": "from ckptflow.plugins import *\nPLUGIN = Plugin(families=[], "
                "references=[Reference(block=GatedMlp, forward=print, keys={})])"
            },
            "Reference for GatedMlp",
        ),
    ],
)
def test_a_broken_plugin_is_named(tmp_path, plugins, message):
    with pytest.raises(CkptflowError, match=message):
        common.load(tmp_path, **plugins)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ('TensorSpec("ffn_size")', 'TensorSpec("fn_size")', "fn_size is no field or property"),
        ('Rule("inner_norm"', 'Rule("iner_norm"', "iner_norm is in no block's TENSORS"),
        ('args={"output_scale"', 'args={"scale"', "scale is no setting"),
        ('"output_scale": "mlp_m', '"scale": "mlp_m', "scale is no setting"),
        ("marker=", 'flags=("my-flag",), marker=', "my-flag must be spelt"),
        ("blocks=", 'fixed_settings={"qknorm": True}, blocks=', "qknorm is no setting"),
        ("blocks=", 'config_mappings=(boolean_key("b", "bais"),), blocks=', "bais is no setting"),
        ("blocks=", 'config_defaults={"rms_eps": 1}, blocks=', "rms_eps is in config_defaults"),
    ],
)
def test_a_misspelt_name_is_found_on_loading(tmp_path, right, wrong, message):
    with pytest.raises(CkptflowError, match=f"(?s)plugin mine has mistakes.*{message}"):
        common.load(tmp_path, mine=EXTRA_NORM.replace(right, wrong))
    assert "mine" not in FAMILIES


def test_the_built_in_families_have_no_misspelt_name():
    assert [(name, *list_mistakes(family)) for name, family in FAMILIES.items()] == [
        (name,) for name in FAMILIES
    ]


def test_loading_is_done_once_and_leaves_the_folder_as_it_was(tmp_path):
    folder = common.write(tmp_path, mine="\ufeff" + common.RENAMED, _helper="raise SystemExit")
    assert load_plugins(folder) == load_plugins(str(folder)) == load_plugins()
    assert FAMILIES["mine"].plugin == "mine"
    assert {path.name for path in (folder / "plugins").iterdir()} == {"mine.py", "_helper.py"}
    with pytest.raises(CkptflowError, match="Two plugins are called mine"):
        load_plugins(shutil.copytree(folder, tmp_path / "copy"))
    with pytest.raises(CkptflowError, match="is not there"):
        load_plugins(tmp_path / "nowhere")


def test_sizes_may_differ_by_layer(llama, tmp_path):
    common.load(tmp_path, mine=common.TAPERED)
    shapes = ckptflow.open_checkpoint(common.taper(llama)).shapes
    assert [shapes[f"layers.{n}.up"][0] for n in range(4)] == common.WIDTHS
    out = ckptflow.convert(llama, tmp_path / "out", shards=2).path
    models.assert_same_tensors(models.saved_tensors(out), models.saved_tensors(llama))
    assert support.config_of(out)["intermediate_sizes"] == common.WIDTHS
    assert ckptflow.convert(llama, out, shards=2).up_to_date
    assert "ffn_sizes" in support.refusal(llama, tmp_path, "megatron")  # it has no such argument
    support.edit_json(llama / "config.json", intermediate_sizes=common.WIDTHS[::-1])
    assert "layers.0.mlp" in support.refusal(llama, tmp_path)


def test_a_layer_may_have_one_block(llama, tmp_path):
    def keep_one_block(tensors):
        for key in [key for key in tensors if ".layers." in key]:
            is_mlp = "mlp" in key or "post_attention" in key
            if is_mlp != int(key.split(".")[2]) % 2:
                del tensors[key]

    common.load(tmp_path, mine=ONE_BLOCK_PER_LAYER)
    common.rename_class(llama)
    support.edit_weights(llama / support.WEIGHTS, keep_one_block)
    shapes = ckptflow.open_checkpoint(llama).shapes
    assert [f"layers.{n}.q" in shapes for n in range(4)] == [True, False] * 2
    assert [f"layers.{n}.up" in shapes for n in range(4)] == [False, True] * 2
    out = ckptflow.convert(llama, tmp_path / "out", verify="logits").path
    models.assert_same_tensors(models.saved_tensors(out), models.saved_tensors(llama))
    assert "only one block" in support.refusal(llama, tmp_path, "megatron")
