"""The arithmetic of each quantisation format, in both directions."""

from ckptflow.tensors.formats import fp8, int4, mxfp4, q8_0
from ckptflow.tensors.formats.base import Format

FORMATS: dict[str, Format] = {
    "fp8": fp8.Fp8(),
    "int4": int4.Int4(),
    "mxfp4": mxfp4.Mxfp4(),
    "q8_0": q8_0.Q8Zero(),
}
