"""Plugins and models for the tests of plugins."""

from contextlib import contextmanager

import transformers

from ckptflow import plugin_loader
from ckptflow.checks.reference.registry import BY_BLOCK, KEYS_BY_MODEL_TYPE
from ckptflow.families.registry import FAMILIES, PLUGIN_VERSIONS
from ckptflow.plugins import load_plugins
from tests import model_configs, models, support
from tests.flows.harness import ROOT

EXAMPLE = ROOT / "examples/apertus"
# A Llama under another name.
RENAMED = """
from ckptflow.plugins import Attention, Family, GatedMlp, Plugin

FAMILY = Family(model_type="mine", hf_class="MineForCausalLM", blocks=(Attention, GatedMlp))
PLUGIN = Plugin(families=[FAMILY])
"""
# The same, with an MLP whose width differs by layer.
TAPERED = """
from ckptflow.plugins import Attention, Family, GatedMlp, Plugin


class TaperedMlp(GatedMlp):
    ffn_sizes: tuple[int, ...] = ()

    @classmethod
    def for_layer(cls, settings, layer):
        return cls.from_settings(settings | {"ffn_size": settings["ffn_sizes"][layer]})


FAMILY = Family(
    model_type="mine",
    hf_class="MineForCausalLM",
    blocks=(Attention, TaperedMlp),
    config_keys={"ffn_sizes": "intermediate_sizes"},
)
PLUGIN = Plugin(families=[FAMILY])
"""
WIDTHS = [168, 120, 72, 24]


@contextmanager
def restoring_registries():
    tables = FAMILIES, BY_BLOCK, KEYS_BY_MODEL_TYPE, PLUGIN_VERSIONS, plugin_loader._loaded_from
    copies = [dict(table) for table in tables]

    def restore():
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)

    try:
        yield restore
    finally:
        restore()


def write(folder, **plugins):
    """Write each plugin's code into a config folder, and return that."""
    (folder / "conf/plugins").mkdir(parents=True, exist_ok=True)
    for name, code in plugins.items():
        (folder / f"conf/plugins/{name}.py").write_text(code)
    return folder / "conf"


def load(folder, **plugins):
    return load_plugins(write(folder, **plugins))


def rename_class(folder, **changes):
    names = {"model_type": "mine", "architectures": ["MineForCausalLM"]}
    support.edit_json(folder / "config.json", **names, **changes)
    return folder


def taper(llama):
    def narrow(tensors):
        for layer, width in enumerate(WIDTHS):
            for name, axis in (("gate", 0), ("up", 0), ("down", 1)):
                key = f"model.layers.{layer}.mlp.{name}_proj.weight"
                tensors[key] = tensors[key].narrow(axis, 0, width)

    support.edit_weights(llama / support.WEIGHTS, narrow)
    return rename_class(llama, intermediate_sizes=WIDTHS)


def save_apertus(folder):
    sizes = {key: value for key, value in model_configs.SIZES.items() if key != "head_dim"}
    config = transformers.ApertusConfig(**sizes | {"max_position_embeddings": 65536})
    model = models.randomise(transformers.ApertusForCausalLM(config))
    for number, layer in enumerate(model.model.layers):  # buffers, which are not randomised
        layer.mlp.act_fn.beta.fill_(0.25 * (number + 1))
        layer.mlp.act_fn.eps.fill_(-0.125 * (number + 1))
    model.save_pretrained(folder)
    return folder
