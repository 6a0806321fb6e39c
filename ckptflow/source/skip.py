"""The parts of a model that ``source.skip`` can leave out: a vision tower, and MTP layers."""

from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError
from ckptflow.base.units import count
from ckptflow.families import Unsupported
from ckptflow.layouts.base import ParsedFiles
from ckptflow.layouts.checkpoint import in_rank
from ckptflow.layouts.hf.decoder_config import MTP_KEYS
from ckptflow.tensors.recipes import Tensor

_WORDS = {"vision": "the vision tower", "mtp": "MTP"}


class Parts(NamedTuple):
    vision_encoder: dict[str, Tensor]  # unless it is skipped
    skipped: list[str]  # in words


def remove_components(parsed: ParsedFiles, skip: tuple[str, ...], path: str) -> Parts:
    """Remove the tower, and whatever is skipped, from what was parsed."""
    if "vision" in skip and parsed.architecture_class is Unsupported:
        raise CkptflowError(
            f"source.skip cannot tell the vision tower of {path}, which is of no known family "
            f"({parsed.unsupported_reason})."
        )
    taken = {
        part: {in_rank(rank, key): parsed.stored[rank].pop(key) for rank, key in places}
        for part, places in parsed.components.items()
        if places and (part in skip or part == "vision")
    }
    if "mtp" in taken and parsed.architecture_class is Unsupported:
        shapes = parsed.settings["tensors"].items()
        parsed.settings["tensors"] = {
            key: shape for key, shape in shapes if key not in taken["mtp"]
        }
        shared = parsed.settings["shared"].items()
        parsed.settings["shared"] = {key: name for key, name in shared if key not in taken["mtp"]}
        parsed.hf_config = _without_mtp(parsed.hf_config)
    elif "mtp" in taken:
        parsed.settings["mtp_layers"] = 0
    skipped = [f"{_WORDS[p]} ({count(len(taken[p]), 'tensor')})" for p in taken if p in skip]
    return Parts({} if "vision" in skip else taken.get("vision", {}), skipped)


def _without_mtp(config: dict[str, Any]) -> dict[str, Any]:
    config = config | {key: 0 for key in MTP_KEYS if key in config}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = text | {key: 0 for key in MTP_KEYS if key in text}
    return config
