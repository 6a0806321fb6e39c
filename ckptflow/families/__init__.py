"""A family builds a model's components from its settings, and says how transformers names them."""

from ckptflow.families import built_in
from ckptflow.families.clip import Clip
from ckptflow.families.codegeex import CodeGeeX
from ckptflow.families.decoder import Decoder
from ckptflow.families.family import Family
from ckptflow.families.registry import VISION_FAMILIES, register_families
from ckptflow.families.unsupported import Unsupported
from ckptflow.families.vision_family import VisionFamily
from ckptflow.model.architecture import Architecture

__all__ = ["ARCHITECTURES", "Clip", "CodeGeeX", "Decoder", "Unsupported"]

ARCHITECTURES: dict[str, type[Architecture]] = {
    each.category: each for each in (Decoder, Clip, CodeGeeX, Unsupported)
}

register_families(each for each in built_in.list_families() if isinstance(each, Family))
VISION_FAMILIES.update(
    (each.model_type, each) for each in built_in.list_families() if isinstance(each, VisionFamily)
)
