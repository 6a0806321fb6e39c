"""CLIP under OpenAI's and open_clip's names: a TorchScript archive or a state dict."""

import re
from collections.abc import Collection
from typing import Any

from ckptflow.base.errors import CkptflowError
from ckptflow.containers.state_dict import read_state_dict, strip_wrappers
from ckptflow.families.clip import SIMILARITY, Clip
from ckptflow.families.vision_family import VISION
from ckptflow.layouts.base import Items, Layout, Package, ParsedFiles, existing, one_file
from ckptflow.layouts.checkpoint import Description, Options, UnknownSetting
from ckptflow.layouts.configs import unknown_settings
from ckptflow.layouts.measuring import measure
from ckptflow.model.config import format_setting, get_typed
from ckptflow.model.rule import TEXT, Rule, Table, in_component, with_biases
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json

FILE, CONFIG = "open_clip_pytorch_model.bin", "open_clip_config.json"
_BLOCK = with_biases(
    {
        "ln_1.weight": Rule("attention_norm"),
        "attn.in_proj_weight": Rule(("q", "k", "v")),
        "attn.out_proj.weight": Rule("o"),
        "ln_2.weight": Rule("mlp_norm"),
        "mlp.c_fc.weight": Rule("up"),
        "mlp.c_proj.weight": Rule("down"),
    }
)
_NORMS = {
    "visual.ln_pre.weight": Rule("pre_norm", component=VISION),
    "visual.ln_post.weight": Rule("post_norm", component=VISION),
    "ln_final.weight": Rule("final_norm", component=TEXT),
}
TABLE = {
    "visual.class_embedding": Rule("class_token", component=VISION),
    "visual.conv1.weight": Rule("patches", component=VISION),
    "visual.positional_embedding": Rule("positions", component=VISION),
    "visual.proj": Rule("projection", transposed=True, component=VISION),
    "token_embedding.weight": Rule("embed", component=TEXT),
    "positional_embedding": Rule("positions", component=TEXT),
    "text_projection": Rule("projection", transposed=True, component=TEXT),
    "logit_scale": Rule("logit_scale", component=SIMILARITY),
    **with_biases(_NORMS),
    **in_component(VISION, _BLOCK, "visual.transformer.resblocks.{layer}."),
    **in_component(TEXT, _BLOCK, "transformer.resblocks.{layer}."),
}
_NO_WEIGHTS = re.compile(r"input_resolution|context_length|vocab_size|(.*\.)?attn_mask")
_HEAD_SIZE = 64
VISION_ENCODER_SETTINGS = frozenset(
    {"num_layers", "hidden_size", "ffn_size", "num_heads", "patch_size", "image_size", "channels"}
    | {"norm_eps", "activation=quick_gelu", "activation=gelu"}
)
# Keys of an encoder's config that change outputs, with the values that the family covers.
_SUPPORTED_VALUES = {
    "pool_type": ("tok", "argmax"),
    "no_causal_mask": (False,),
    "norm_kwargs": (None,),
    "act_kwargs": (None,),
    "global_average_pool": (False,),
}
_RECOGNISED_KEYS = {
    *_SUPPORTED_VALUES, "context_length", "custom_text", "embed_dim", "head_width", "heads",
    "hf_tokenizer_name", "image_size", "layers", "mlp_ratio", "patch_dropout", "patch_size",
    "preprocess_cfg", "quick_gelu", "text_cfg", "vision_cfg", "vocab_size", "width",
}  # fmt: skip


def openai_defaults(settings: Settings) -> Settings:
    """Return the activation, epsilon and head counts of OpenAI's CLIP of this width.

    Other widths get no head count: wider models are open_clip's, whose heads are not 64 wide.
    """
    defaults: Settings = {"activation": "quick_gelu", "norm_eps": 1e-5}
    if settings.get("hidden_size") in (768, 1024):
        defaults["num_heads"] = settings["hidden_size"] // _HEAD_SIZE
    if settings.get("text_hidden_size") in (512, 768):
        defaults["text_num_heads"] = settings["text_hidden_size"] // _HEAD_SIZE
    return defaults


def warn_of_missing_parts(rules: Table, arch: Clip) -> list[str]:
    """Return the warning for a vision encoder that has less than a loader expects."""
    present = {
        name for placed in arch.components[VISION].placed_blocks() for name in placed.block.shapes
    }
    keys = [
        key
        for key, rule in rules.items()
        if rule.component == VISION and rule.names[0] not in present
    ]
    absent = ", ".join(keys if arch.text_num_layers else [*keys, "the text encoder"])
    return [f"The source lacks {absent}. Nothing was made up, so the output lacks it too."]


class OpenAIClip(Layout):
    name = "openai_clip"
    group = "openai_clip"
    architectures = (Clip,)
    can_choose_state_dict = True
    supported_settings = VISION_ENCODER_SETTINGS | {
        "post_norm", "embed_size", "text_num_layers", "text_hidden_size", "text_ffn_size",
        "text_num_heads", "vocab_size", "context_length",
    }  # fmt: skip

    def table(self, arch: Clip, options: Options) -> Table:
        return TABLE

    def find(self, folder: Place) -> list[Place]:
        return existing(folder, "open_clip_model.safetensors", FILE)

    def recognizes(self, keys: Collection[str]) -> bool:
        return "visual.conv1.weight" in keys or {"conv1.weight", "class_embedding"} <= set(keys)

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        notes: list[str] = []
        saved = strip_wrappers(read_state_dict(files[0], notes, self.state_dict), files[0])
        prefix = "visual." if "class_embedding" in saved else ""  # a vision encoder saved alone
        tensors = {
            prefix + key.removeprefix("text."): tensor
            for key, tensor in saved.items()
            if not _NO_WEIGHTS.fullmatch(key)
        }
        if "visual.class_embedding" not in tensors:
            raise CkptflowError(
                f"{files[0]} is a ResNet CLIP, or no CLIP. Only ViTs are supported."
            )
        measured = measure(TABLE, Clip, tensors)
        settings: Settings = {}
        unknown: list[UnknownSetting] = []
        if existing(root, CONFIG):
            config = read_json(root / CONFIG)
            settings, unknown = _config_settings(config, measured, root / CONFIG)
            if steps := config.get("preprocess_cfg"):
                notes.append(f"The preprocess_cfg of {CONFIG} is not carried over: {steps}.")
        return ParsedFiles(
            architecture_class=Clip,
            stored={"": tensors},
            measured=measured,
            settings=settings,
            config=CONFIG,
            defaults=openai_defaults(measured),
            placeholders={"text_num_heads": 1} if measured.get("text_num_layers") else {},
            unknown_settings=unknown,
            notes=notes,
        )

    def unsupported_values(self, arch: Clip) -> list[str]:
        return [] if arch.norm_eps == 1e-5 else [f"norm_eps={arch.norm_eps:g}"]

    def package(self, description: Description, options: Options, items: Items) -> Package:
        arch = description.arch
        assert isinstance(arch, Clip)
        config: dict[str, Any] = {
            "embed_dim": arch.embed_size,
            "quick_gelu": arch.activation == "quick_gelu",
            "vision_cfg": {
                "image_size": arch.image_size,
                "patch_size": arch.patch_size,
                "layers": arch.num_layers,
                "width": arch.hidden_size,
                "head_width": arch.hidden_size // arch.num_heads,
                "mlp_ratio": _mlp_ratio(arch.ffn_size, arch.hidden_size),
            },
        }
        widths_and_heads = [(arch.hidden_size, arch.num_heads)]
        if arch.text_num_layers:
            widths_and_heads.append((arch.text_hidden_size, arch.text_num_heads))
            config["text_cfg"] = {
                "context_length": arch.context_length,
                "vocab_size": arch.vocab_size,
                "layers": arch.text_num_layers,
                "width": arch.text_hidden_size,
                "heads": arch.text_num_heads,
                "mlp_ratio": _mlp_ratio(arch.text_ffn_size, arch.text_hidden_size),
            }
        warnings = (
            [] if arch.post_norm and arch.text_num_layers else warn_of_missing_parts(TABLE, arch)
        )
        if not config["quick_gelu"] or any(
            width != num_heads * _HEAD_SIZE for width, num_heads in widths_and_heads
        ):
            warnings.append(
                f"OpenAI's loader assumes QuickGELU and heads of {_HEAD_SIZE}, which this model "
                f"does not have. Load it with open_clip and {CONFIG}."
            )
        # With eos_token_id=2, transformers pools at the highest id, as this layout's loaders do.
        eos_id = description.attachments.hf_config.get("eos_token_id", 2)
        if eos_id not in (2, arch.vocab_size - 1):
            warnings.append(
                f"This model pools its text at eos_token_id={eos_id}, and this layout's loaders "
                "at the highest id in the text. Text features differ unless you pool them yourself."
            )
        small_files = {CONFIG: json_bytes({"model_cfg": config})}
        return Package([one_file(FILE, "torch", items)], small_files, warnings)


def _mlp_ratio(ffn_size: int, width: int) -> float:
    """Return a ratio for which open_clip's ``int(width * mlp_ratio)`` is exactly ``ffn_size``."""
    ratio = ffn_size / width
    if int(ratio * width) == ffn_size:
        return ratio
    return (ffn_size + 0.5) / width


def _config_settings(
    config: dict[str, Any], measured: Settings, path: Place
) -> tuple[Settings, list[UnknownSetting]]:
    """Return the settings in open_clip's config, and its unrecognised keys.

    ``measured`` has the settings that were inferred from the tensors' shapes.
    """
    model = get_typed(config, "model_cfg", dict, path) or config
    vision = get_typed(model, "vision_cfg", dict, path)
    text = get_typed(model, "text_cfg", dict, path)
    for encoder in (vision, text):
        for key, supported in _SUPPORTED_VALUES.items():
            if key in encoder and encoder[key] not in supported:
                raise CkptflowError(
                    f"{path}: {format_setting(key, encoder[key])} is not supported."
                )
    head_size = get_typed(vision, "head_width", int, path) or _HEAD_SIZE
    settings: Settings = {
        "activation": "quick_gelu" if model.get("quick_gelu") else "gelu",
        "norm_eps": 1e-5,
        "num_heads": measured.get("hidden_size", 0) // head_size,
    }
    if size := vision.get("image_size"):
        sides = size if isinstance(size, list) else [size]
        if any(side != sides[0] for side in sides):
            raise CkptflowError(
                f"{path}: {format_setting('image_size', size)} is not supported, only squares."
            )
        settings["image_size"] = sides[0]
    if measured.get("text_num_layers"):
        settings["text_num_heads"] = text.get("heads", 8)
    return settings, unknown_settings(model | vision | text, _RECOGNISED_KEYS, CONFIG)
