"""A family lists a model's logical tensors, with named axes, from its architecture."""

from ckptflow.families.clip import Clip
from ckptflow.families.codegeex import CodeGeeX
from ckptflow.families.decoder import Decoder
from ckptflow.families.opaque import Opaque

__all__ = ["AnyArchitecture", "Clip", "CodeGeeX", "Decoder", "Opaque"]

AnyArchitecture = Decoder | Clip | CodeGeeX | Opaque
