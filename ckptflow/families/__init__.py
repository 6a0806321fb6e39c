"""A family builds a model's components from its settings, and says how transformers names them."""

from ckptflow.families import built_in
from ckptflow.families.clip import Clip
from ckptflow.families.codegeex import CodeGeeX
from ckptflow.families.decoder import Decoder
from ckptflow.families.registry import register_families
from ckptflow.families.unsupported import Unsupported
from ckptflow.model.architecture import Architecture

__all__ = ["ARCHITECTURES", "Clip", "CodeGeeX", "Decoder", "Unsupported"]

ARCHITECTURES: dict[str, type[Architecture]] = {
    each.category: each for each in (Decoder, Clip, CodeGeeX, Unsupported)
}

register_families(built_in.list_families())
