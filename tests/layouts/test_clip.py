"""CLIP between OpenAI's, open_clip's and Hugging Face's forms."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import ckptflow
from ckptflow import CkptflowError
from tests import models
from tests.layouts import clip_model
from tests.layouts.clip_model import IMAGES, TEXTS
from tests.layouts.common import gap, load, read_json, write_json

HEADS = {"num_heads": clip_model.HEADS, "text_num_heads": clip_model.TEXT_HEADS}
WEIGHTS = "open_clip_pytorch_model.bin"
TOLERANCE = 2e-5  # GELU for QuickGELU moves the logits by 1e-3


@pytest.fixture(scope="module")
def clip():
    return clip_model.build()


@pytest.fixture(scope="module")
def hf_clip(clip, tmp_path_factory):
    """As transformers itself saves it."""
    work = tmp_path_factory.mktemp("clip")
    torch.save(clip.state_dict(), work / "clip.pt")
    ours = ckptflow.convert(work / "clip.pt", work / "ours", model=HEADS).path
    models.load_strictly(ours, transformers.CLIPModel).save_pretrained(work / "theirs")
    return work / "theirs"


@torch.no_grad()
def hf_logits(folder):
    return models.load_strictly(folder, transformers.CLIPModel)(TEXTS, IMAGES).logits_per_image


def as_torchscript(model, path):
    model = clip_model.build()
    for name in ("input_resolution", "context_length", "vocab_size"):
        model.register_buffer(name, torch.tensor(9))
    torch.jit.trace(model, (IMAGES, TEXTS), check_trace=False).save(path)


def as_state_dict(model, path):
    torch.save(model.state_dict(), path)


def as_training_checkpoint(model, path):
    """open_clip's, of a model with a separate text encoder, under DDP."""
    state = {
        "module." + "text." * (not key.startswith(("visual.", "logit"))) + key: tensor
        for key, tensor in model.state_dict().items()
    }
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}}
    torch.save({"epoch": 3, "state_dict": state, "optimizer": optimizer}, path)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("save", [as_torchscript, as_state_dict, as_training_checkpoint])
def test_openai_names_to_hf_and_to_a_plain_state_dict(clip, tmp_path, save):
    save(clip, file := tmp_path / "ViT.pt")
    hf = ckptflow.convert(file, tmp_path / "hf", model=HEADS)
    assert gap(hf_logits(hf.path), clip(IMAGES, TEXTS)) < TOLERANCE
    assert hf.manifest["left_out"] == []
    plain = ckptflow.convert(file, tmp_path / "plain", "openai_clip", model=HEADS).path
    models.assert_same_tensors(load(plain / WEIGHTS), clip.state_dict())


def test_hf_to_openai_names(clip, hf_clip, tmp_path):
    out = ckptflow.convert(hf_clip, tmp_path / "out", "openai_clip")
    models.assert_same_tensors(load(out.path / WEIGHTS), clip.state_dict())
    assert any("heads of 64" in warning for warning in out.manifest["warnings"])
    (out.path / "ckptflow.json").unlink()
    assert ckptflow.diff(out.path, hf_clip).same
    assert torch.equal(
        hf_logits(ckptflow.convert(out.path, tmp_path / "hf").path), hf_logits(hf_clip)
    )


def open_clip_folder(folder, model, vision=(), **more):
    folder.mkdir()
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    vision = {"width": 48, "head_width": 12, "image_size": 20, **dict(vision)}
    config = {"vision_cfg": vision, "text_cfg": {"heads": 3}}
    write_json(folder / "open_clip_config.json", {"model_cfg": config, **more})
    return folder


@pytest.mark.parametrize("image_size", [20, [20, 20]])
def test_open_clips_config_gives_heads_and_activation(clip, tmp_path, image_size):
    model = clip_model.build(torch.nn.GELU)
    source = open_clip_folder(tmp_path / "source", model, {"image_size": image_size})
    logits = hf_logits(ckptflow.convert(source, tmp_path / "hf").path)
    assert gap(logits, model(IMAGES, TEXTS)) < TOLERANCE
    assert gap(logits, clip(IMAGES, TEXTS)) > 10 * TOLERANCE


def test_open_clips_preprocessing_is_not_dropped_in_silence(clip, tmp_path):
    source = open_clip_folder(tmp_path / "source", clip, preprocess_cfg={"mean": [0.5] * 3})
    notes = ckptflow.convert(source, tmp_path / "hf").manifest["notes"]
    assert any("preprocess_cfg" in note and "0.5" in note for note in notes)


@pytest.mark.parametrize("vision", [{"pool_type": "avg"}, {"image_size": [10, 40]}])
def test_an_open_clip_variant_is_refused_by_name(clip, tmp_path, vision):
    source = open_clip_folder(tmp_path / "source", clip, vision)
    with pytest.raises(CkptflowError, match=f"{min(vision)}=.* is not supported"):
        ckptflow.convert(source, tmp_path / "hf")


def test_pooling_at_another_token_is_not_dropped_in_silence(hf_clip, tmp_path):
    model = models.load_strictly(hf_clip, transformers.CLIPModel)
    for token, warned in ((2, False), (100, False), (7, True)):
        model.config.text_config.eos_token_id = token
        model.save_pretrained(source := tmp_path / f"source{token}")
        out = ckptflow.convert(source, tmp_path / f"out{token}", "openai_clip")
        assert any("eos_token_id" in warning for warning in out.manifest["warnings"]) == warned
        back = ckptflow.convert(out.path, tmp_path / f"back{token}").path
        assert torch.equal(hf_logits(back), hf_logits(source))


def test_heads_are_assumed_only_for_openais_widths(clip, tmp_path):
    as_state_dict(clip, tmp_path / "narrow.pt")
    with pytest.raises(CkptflowError, match=r"model\.num_heads.*model\.text_num_heads"):
        ckptflow.convert(tmp_path / "narrow.pt", tmp_path / "out")
    as_state_dict(clip_model.build(width=768, heads=12, layers=1).visual, tmp_path / "base.pt")
    out = ckptflow.convert(tmp_path / "base.pt", tmp_path / "out")
    assert read_json(out.path / "config.json")["num_attention_heads"] == 12
    assert any("num_heads; took 12" in warning for warning in out.manifest["warnings"])


def test_mixed_dtypes_are_kept(clip, tmp_path):
    state = {k: v if "ln_" in k else v.half() for k, v in clip.state_dict().items()}
    torch.save(state, tmp_path / "mixed.pt")
    ckptflow.convert(tmp_path / "mixed.pt", tmp_path / "hf", model=HEADS)
    back = ckptflow.convert(tmp_path / "hf", tmp_path / "back", "openai_clip").path
    models.assert_same_tensors(load(back / WEIGHTS), state)


@pytest.mark.parametrize("prefix", ["", "visual."])
def test_openais_tower_alone(clip, tmp_path, prefix):
    torch.save(clip.visual.state_dict(prefix=prefix), file := tmp_path / "encoder.pt")
    out = ckptflow.convert(file, tmp_path / "hf", model=HEADS).path
    encoder = models.load_strictly(out, transformers.CLIPVisionModelWithProjection)
    assert gap(encoder(IMAGES).image_embeds, clip.visual(IMAGES)) < 10 * TOLERANCE


@pytest.mark.parametrize("kind", ["CLIPVisionModel", "CLIPVisionModelWithProjection"])
def test_hfs_tower_alone(clip, hf_clip, tmp_path, kind):
    config = transformers.CLIPConfig.from_pretrained(hf_clip).vision_config
    config.projection_dim = clip_model.EMBED
    encoder = models.randomise(getattr(transformers, kind)(config))
    encoder.save_pretrained(tmp_path / "encoder")
    openai = ckptflow.convert(tmp_path / "encoder", tmp_path / "openai", "openai_clip").path
    state = {key.removeprefix("visual."): tensor for key, tensor in load(openai / WEIGHTS).items()}
    assert ("proj" in state) == kind.endswith("Projection")
    judge = clip_model.build().visual
    judge.proj.data = state.setdefault("proj", torch.eye(clip_model.WIDTH))
    judge.load_state_dict(state, strict=True)
    back = models.load_strictly(ckptflow.convert(openai, tmp_path / "back").path, type(encoder))
    for model in (encoder, back):
        output = model(IMAGES)
        embedded = output.get("image_embeds", output.get("pooler_output"))
        assert gap(embedded, judge(IMAGES)) < 10 * TOLERANCE


@pytest.mark.parametrize("target", ["megatron_clip", "megatron"])
def test_what_megatron_leaves_out_is_listed_and_never_made_up(clip, hf_clip, tmp_path, target):
    out = ckptflow.convert(hf_clip, tmp_path / "megatron", target, tp=2)
    left_out = set(out.manifest["left_out"])
    vision = {"vision.post_norm", "vision.post_norm_bias", "vision.projection", "logit_scale"}
    assert {name for name in left_out if not name.startswith("text.")} == vision
    assert {"text.embed", "text.layers.N.q"} <= left_out
    back = ckptflow.convert(out.path, tmp_path / "back", "openai_clip")
    kept = clip.visual.state_dict(prefix="visual.")
    for key in ("visual.ln_post.weight", "visual.ln_post.bias", "visual.proj"):
        del kept[key]
        assert any(key in warning for warning in back.manifest["warnings"])
    models.assert_same_tensors(load(back.path / WEIGHTS), kept)
    hf = ckptflow.convert(out.path, tmp_path / "hf")
    assert any("post_layernorm.weight" in warning for warning in hf.manifest["warnings"])
    _, report = transformers.CLIPVisionModel.from_pretrained(hf.path, output_loading_info=True)
    assert {key.split(".")[-2] for key in report["missing_keys"]} == {"post_layernorm"}


def test_a_resnet_and_a_senseless_target_are_refused(hf_clip, tmp_path):
    torch.save({"visual.conv1.weight": torch.ones(4, 3, 3, 3)}, tmp_path / "RN50.pt")
    with pytest.raises(CkptflowError, match="ResNet"):
        ckptflow.convert(tmp_path / "RN50.pt", tmp_path / "out")
    with pytest.raises(CkptflowError, match=r"CLIP model.*hf, .*megatron_clip, openai_clip\.$"):
        ckptflow.convert(hf_clip, tmp_path / "out", "mindspore")
