"""A vision-language model's tensors in transformers: its publisher's keys, and the others."""

import re
from collections.abc import Iterable

from ckptflow.families import Decoder
from ckptflow.families.vision_family import Tensors, VisionFamily, rename_keys
from ckptflow.layouts.hf import decoder_names
from ckptflow.layouts.vision_rules import list_vision_rules
from ckptflow.model.rule import Rules, as_rules

_VISION_ENCODER = re.compile(
    r"(model\.)?(visual|vision_tower|multi_modal_projector|mm_projector"
    r"|audio_tower|embed_vision|embed_audio)\."
)
_TO_TEXT_MODEL = {
    r"language_model\.model\.blocks\.": "model.layers.",  # as transformers saves Kimi K2.5
    r"model\.language_model\.|language_model\.model\.": "model.",
    r"language_model\.": "",
}


def list_vision_keys(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if _VISION_ENCODER.match(key)]


def with_text_model_keys(tensors: Tensors) -> Tensors:
    """Return the tensors with the text model's under the keys that it would have alone."""
    return rename_keys(tensors, _TO_TEXT_MODEL)


def has_transposed_experts(vision: VisionFamily | None) -> bool:
    """Return whether the publisher stores the experts as inputs x outputs."""
    rules = as_rules(vision.text_tensor_names).values() if vision else ()
    return any(rule.transposed for rule in rules)


def list_transposed_experts(tensors: Tensors, hidden_size: int) -> set[str]:
    """Return the keys of stacked experts that are inputs x outputs, as the publisher's are.

    transformers 5 saves outputs x inputs under the same keys. A square matrix does not show which
    it is, but only one of a layer's two can be square, and it then goes with the other.
    """
    transposed = set()
    for gate_up_key in [key for key in tensors if key.endswith(".experts.gate_up_proj")]:
        down_key = gate_up_key.replace("gate_up_proj", "down_proj")
        shown = {}
        for key, hidden_axis in ((gate_up_key, 1), (down_key, 2)):
            shape = tensors[key].shape if key in tensors else ()
            if len(shape) == 3 and shape[1] != shape[2]:
                shown[key] = shape[hidden_axis] == hidden_size
        for key in (gate_up_key, down_key):
            if shown.get(key, any(shown.values())):
                transposed.add(key)
    return transposed


def to_published_key(key: str, vision: VisionFamily) -> str:
    """Return the publisher's key for one that the text model has when it stands alone."""
    if key.startswith("model."):
        return vision.text_prefix + key.removeprefix("model.")
    return vision.head_prefix + key if key.startswith("lm_head.") else key


def list_published_rules(arch: Decoder, separate_experts: bool = False) -> Rules:
    """Return the rules for all of a vision-language model, under its publisher's keys."""
    vision = arch.vision_family
    assert vision is not None
    text_rules = decoder_names.list_rules(
        arch, None if separate_experts else vision.text_tensor_names
    )
    published = [(to_published_key(key, vision), rule) for key, rule in text_rules]
    return published + list_vision_rules(arch)


def warn_of_square_experts(arch: Decoder) -> list[str]:
    """Warn if transformers 5 would take the publisher's orientation for its own."""
    ffn_size = arch.settings["ffn_size"]
    is_square = arch.hidden_size in (ffn_size, 2 * ffn_size)
    if not is_square or not has_transposed_experts(arch.vision_family):
        return []
    return [
        "The experts are stored as the publisher stores them, inputs x outputs, and one of their "
        "matrices is square. transformers 5 goes by the shape, and so loads that one transposed, "
        "with no error. transformers 4.57 and ms-swift load it correctly."
    ]
