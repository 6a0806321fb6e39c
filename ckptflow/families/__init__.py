"""A family lists a model's logical tensors, with named axes, from its architecture."""

from ckptflow.families.base import Architecture
from ckptflow.families.clip import Clip
from ckptflow.families.codegeex import CodeGeeX
from ckptflow.families.decoder.architecture import Decoder
from ckptflow.families.opaque import Unsupported

__all__ = ["ARCHITECTURES", "Clip", "CodeGeeX", "Decoder", "Unsupported"]

ARCHITECTURES: dict[str, type[Architecture]] = {
    each.category: each for each in (Decoder, Clip, CodeGeeX, Unsupported)
}
