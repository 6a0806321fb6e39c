"""The presets of models that are published with a config.json."""

import json
import math
from dataclasses import replace
from decimal import Decimal
from functools import cache

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from ckptflow.families import Decoder
from ckptflow.layouts.hf.decoder_config import build_config
from ckptflow.source.base_model import base_from_config
from ckptflow.source.resolve import build_architecture
from ckptflow.storage import Place
from flows.cli import config
from flows.cli.job import model_settings_in

# The size that each is published as, in billions, and what transformers counts when given the
# published config.json. The second leaves out MTP and any vision encoder.
SIZES = {
    "deepseek_r1": ("671", 671_026_404_352),
    "deepseek_v2": ("236", 235_741_434_880),
    "deepseek_v2_lite": ("16", 15_706_484_224),
    "deepseek_v3": ("671", 671_026_404_352),
    "gemma3_1b": ("1", 999_885_952),
    "gemma3_4b": ("4", 3_880_263_168),
    "gemma3_12b": ("12", 11_766_034_176),
    "gemma3_27b": ("27", 27_009_346_304),
    "glm4_5": ("355", 352_797_814_784),
    "glm4_5_air": ("106", 106_852_245_504),
    "glm4_7": ("355", 352_797_814_784),
    "glm4_7_flash": ("30", 29_943_390_976),
    "gpt2": ("0.124", 124_439_808),
    "gpt2_medium": ("0.355", 354_823_168),
    "gpt2_large": ("0.774", 774_030_080),
    "gpt2_xl": ("1.558", 1_557_611_200),
    "gpt_neox_20b": ("20", 20_554_567_680),
    "gpt_oss_20b": ("20.91", 20_914_757_184),
    "gpt_oss_120b": ("116.83", 116_829_156_672),
    "kimi_k2": ("1e3", 1_026_408_209_408),
    "ministral_8b": ("8", 8_019_808_256),
    "moonlight_16b_a3b": ("16", 15_960_108_544),
    "phi3_mini_4k": ("3.8", 3_821_079_552),
    "phi3_medium_4k": ("14", 13_960_238_080),
    "phi4": ("14", 14_659_507_200),
    "qwen1_5_moe_a2_7b": ("14.3", 14_315_784_192),
    "qwen2_57b_a14b": ("57", 57_408_658_944),
    "qwen2_5_0_5b": ("0.5", 494_032_768),
    "qwen2_5_3b": ("3", 3_085_938_688),
    "qwen2_5_7b": ("7", 7_615_616_512),
    "qwen3_0_6b": ("0.6", 596_049_920),
    "qwen3_1_7b": ("1.7", 1_720_574_976),
    "qwen3_4b": ("4", 4_022_468_096),
    "qwen3_8b": ("8", 8_190_735_360),
    "qwen3_14b": ("14.8", 14_768_307_200),
    "qwen3_32b": ("32", 32_762_123_264),
    "qwen3_30b_a3b": ("30", 30_532_122_624),
    "qwen3_235b_a22b": ("235", 235_093_634_560),
    "qwen3_next_80b_a3b": ("80", 79_674_391_296),
    "qwen3_5_0_8b": ("0.8", 752_393_024),
    "qwen3_5_2b": ("2", 1_881_825_088),
    "qwen3_5_4b": ("4", 4_205_751_296),
    "qwen3_5_9b": ("9", 8_953_803_264),
    "qwen3_5_27b": ("27", 26_895_998_464),
    "qwen3_5_35b_a3b": ("35", 34_660_610_688),
    "qwen3_5_122b_a10b": ("122", 122_111_526_912),
    "qwen3_5_397b_a17b": ("397", 396_346_350_336),
    "qwen3_6_27b": ("27", 26_895_998_464),
    "qwen3_6_35b_a3b": ("35", 34_660_610_688),
}
# Z.ai's report counts MTP, and neither the embedding nor the head.
COUNTED_WITH_MTP = ("glm4_5", "glm4_7")


@cache
def preset(name):
    return model_settings_in(config.compose([f"model={name}"])["model"])


def parameters(arch, *left_out):
    """The routers' balancing biases are buffers."""
    left_out = {*left_out, *arch.ties()}
    return sum(
        math.prod(shape)
        for name, shape in arch.shapes().items()
        if name not in left_out and not name.endswith("router_balance")
    )


@pytest.mark.parametrize("name", SIZES)
def test_a_preset_has_the_size_of_its_model(name):
    arch, (published, exact) = build_architecture(Decoder, preset(name), name), SIZES[name]
    counted = parameters(replace(arch, mtp_layers=0))
    assert counted == exact
    if name in COUNTED_WITH_MTP:
        counted = parameters(arch, "embed", "head")
    last_digit = 10.0 ** Decimal(published).as_tuple().exponent
    assert abs(counted / 1e9 - float(published)) < last_digit  # some round, and some round down


@pytest.mark.parametrize("name", SIZES)
def test_transformers_builds_that_model_from_the_config_that_we_write(name):
    written = json.loads(
        json.dumps(build_config(build_architecture(Decoder, preset(name), name), {}))
    )
    model_class = getattr(transformers, written["architectures"][0])  # Auto lacks kimi_k2
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_dict(written))
    assert model.num_parameters() == SIZES[name][1]


@pytest.mark.parametrize("name", SIZES)
def test_a_preset_leaves_nothing_to_be_asked_for_or_assumed(name):
    model_settings = Decoder.normalize_settings(preset(name))
    assert Decoder.placeholders_for(model_settings).keys() - model_settings.keys() == set()
    assert Decoder.assumptions_about(model_settings) == {}


def test_gpt2_is_the_model_on_the_hub():
    path = Place(hf_hub_download("openai-community/gpt2", "config.json"))
    published = base_from_config(path, "gpt2")
    assert published.unknown_settings == []
    assert build_architecture(Decoder, preset("gpt2"), "gpt2") == build_architecture(
        Decoder, published.settings, "gpt2"
    )
