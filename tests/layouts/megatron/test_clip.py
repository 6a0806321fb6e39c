"""The CLIP vision encoder in megatron-core's CLIPViTModel, and on its way back."""

import pytest
import torch
import transformers

import ckptflow
from tests import models
from tests.layouts.megatron import judge
from tests.layouts.megatron.judge import Split

VISION = {
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_attention_heads": 6,
    "num_hidden_layers": 3,
    "image_size": 20,
    "patch_size": 5,
    "layer_norm_eps": 3e-4,
}
TEXT = VISION | {"hidden_size": 36, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
SPEC = {
    "config": {
        "num_layers": 3,
        "hidden_size": 48,
        "ffn_hidden_size": 88,
        "num_attention_heads": 6,
        "layernorm_epsilon": 3e-4,
    },
    "model": {"patch_dim": 5, "img_h": 20, "img_w": 20},
}
FILES = {
    "megatron_clip": "state_dict_tp_{}.pt",
    "megatron": "release/mp_rank_0{}/model_optim_rng.pt",
}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    config = transformers.CLIPConfig(vision_config=VISION, text_config=TEXT, projection_dim=28)
    model = models.randomise(transformers.CLIPModel(config))
    model.save_pretrained(folder := tmp_path_factory.mktemp("clip"))
    return model, folder


def test_the_tower_at_tp2_gives_the_features_of_transformers(clip, tmp_path):
    model, folder = clip
    pixels = torch.randn(2, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    jobs = []
    for target, file in FILES.items():
        for norms in ("te", "local"):
            output = ckptflow.convert(folder, tmp_path / target / norms, target, tp=2, norms=norms)
            arguments = {"spec": SPEC, "file_pattern": f"{output.path}/{file}", "norms": norms}
            jobs.append(("clip_features", arguments | {"pixels": pixels.tolist()}))
    with torch.no_grad():
        expected = model.vision_model(pixels).last_hidden_state
    distances = [judge.distance(outputs, expected) for outputs in judge.run(Split(tp=2), jobs)]
    print(distances)
    assert all(distance < 2e-5 for distance in distances)


@pytest.mark.parametrize("target", FILES)
def test_the_way_back_names_what_is_lacking_and_invents_nothing(target, clip, tmp_path):
    there = ckptflow.convert(clip[1], tmp_path / "there", target, tp=2)
    for part in ("text", "post_norm", "projection"):
        assert part in " ".join(there.manifest["left_out"])
    back = ckptflow.convert(there.path, tmp_path / "back")
    assert "post_layernorm" in " ".join(back.manifest["warnings"])
    encoder = {
        key: tensor
        for key, tensor in models.saved_tensors(clip[1]).items()
        if key.startswith("vision_model.") and "post_layernorm" not in key
    }
    models.assert_same_tensors(models.saved_tensors(back.path), encoder)
