"""The components that ``source.skip`` can leave out: a vision encoder, and MTP layers."""

from typing import Any

from ckptflow.base.errors import CkptflowError
from ckptflow.base.units import count
from ckptflow.families import Unsupported
from ckptflow.families.decoder import MTP
from ckptflow.families.vision_family import VISION
from ckptflow.layouts.base import ParsedFiles
from ckptflow.layouts.checkpoint import in_rank
from ckptflow.layouts.hf.decoder_config import MTP_KEYS
from ckptflow.tensors.recipes import Tensor

DISPLAY_NAMES = {VISION: "the vision encoder", MTP: "MTP"}


def take_component(parsed: ParsedFiles, component: str) -> dict[str, Tensor]:
    """Remove a component's tensors from ``parsed`` in place, and return them."""
    keys = parsed.components.pop(component, [])
    return {in_rank(rank, key): parsed.stored[rank].pop(key) for rank, key in keys}


def remove_components(parsed: ParsedFiles, skip: tuple[str, ...], path: str) -> list[str]:
    """Remove the components named in ``skip`` from ``parsed`` in place, and describe each."""
    if VISION in skip and parsed.architecture_class is Unsupported:
        raise CkptflowError(
            f"source.skip cannot tell the vision encoder of {path}, whose architecture is "
            f"unsupported ({parsed.unsupported_reason})."
        )
    present = [name for name, keys in parsed.components.items() if keys and name in skip]
    removed = {name: take_component(parsed, name) for name in present}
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
    return [
        f"{DISPLAY_NAMES[name]} ({count(len(tensors), 'tensor')})"
        for name, tensors in removed.items()
    ]


def _without_mtp(config: dict[str, Any]) -> dict[str, Any]:
    config = config | {key: 0 for key in MTP_KEYS if key in config}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = text | {key: 0 for key in MTP_KEYS if key in text}
    return config
