"""The components that ``source.skip`` can leave out: a vision encoder, and MTP layers."""

from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError
from ckptflow.base.units import count
from ckptflow.families import Unsupported
from ckptflow.layouts.base import ParsedFiles
from ckptflow.layouts.checkpoint import in_rank
from ckptflow.layouts.hf.decoder_config import MTP_KEYS
from ckptflow.tensors.recipes import Tensor

_DISPLAY_NAMES = {"vision": "the vision encoder", "mtp": "MTP"}


class RemovedComponents(NamedTuple):
    vision_encoder: dict[str, Tensor]  # unless it is skipped
    skipped: list[str]  # in words


def remove_components(parsed: ParsedFiles, skip: tuple[str, ...], path: str) -> RemovedComponents:
    """Remove the vision encoder, and the components named in ``skip``, from ``parsed`` in place.

    The vision encoder is always taken out of the language model's tensors, and is returned unless
    it is skipped.
    """
    if "vision" in skip and parsed.architecture_class is Unsupported:
        raise CkptflowError(
            f"source.skip cannot tell the vision encoder of {path}, whose architecture is "
            f"unsupported ({parsed.unsupported_reason})."
        )
    removed: dict[str, dict[str, Tensor]] = {}
    for component, keys in parsed.components.items():
        if keys and (component in skip or component == "vision"):
            removed[component] = {
                in_rank(rank, key): parsed.stored[rank].pop(key) for rank, key in keys
            }
    if "mtp" in removed and parsed.architecture_class is Unsupported:
        # An unsupported architecture's settings are just its tensors' shapes and its tied weights.
        shapes = parsed.settings["tensors"].items()
        parsed.settings["tensors"] = {
            key: shape for key, shape in shapes if key not in removed["mtp"]
        }
        shared = parsed.settings["shared"].items()
        parsed.settings["shared"] = {key: name for key, name in shared if key not in removed["mtp"]}
        parsed.hf_config = _without_mtp(parsed.hf_config)
    elif "mtp" in removed:
        parsed.settings["mtp_layers"] = 0
    skipped = [
        f"{_DISPLAY_NAMES[name]} ({count(len(tensors), 'tensor')})"
        for name, tensors in removed.items()
        if name in skip
    ]
    return RemovedComponents({} if "vision" in skip else removed.get("vision", {}), skipped)


def _without_mtp(config: dict[str, Any]) -> dict[str, Any]:
    config = config | {key: 0 for key in MTP_KEYS if key in config}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = text | {key: 0 for key in MTP_KEYS if key in text}
    return config
