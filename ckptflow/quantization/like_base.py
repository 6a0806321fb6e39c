"""``target.quantize=base``: reads from a quantised model's headers how each weight is stored."""

from ckptflow.adapters.module_groups import get_text_config
from ckptflow.base.errors import CkptflowError
from ckptflow.layouts.checkpoint import BaseQuantization, WeightFormat
from ckptflow.quantization import dequantize
from ckptflow.quantization.dequantize import Config, Tensors
from ckptflow.tensors.formats import fp8
from ckptflow.tensors.formats.base import EXPONENT_DTYPES
from ckptflow.tensors.recipes import (
    Cast,
    Computed,
    Decoded,
    Encoding,
    Stack,
    Tensor,
    Zeros,
    interned,
)

_LARGEST_CELL = 128
_KEYS = (*dequantize.CONFIG_KEYS, dequantize.EXPERT_DTYPE)
# The last is DeepSeek-V4's.
_SCALE_KEYS = ("{key}_scale_inv", "{key}_scale", "{key}_scales", "{module}.scale")


def read_base_quantization(saved: Tensors, config: Config, where: str) -> BaseQuantization:
    """Return how the base with these tensors and this config is quantised. No weight is read."""
    settings = dequantize.settings_in(config, where)
    if not settings:
        raise CkptflowError(
            f"target.quantize=base needs a quantised source.base, and {where} has no "
            "quantization_config. Set source.base to the release, or name a format."
        )
    if not dequantize.is_decodable(settings):
        raise _cannot_write(where, f"is quantised with {settings.get('quant_method')!s:.40}")
    if any(key.endswith(("input_scale", "activation_scale")) for key in saved):
        raise _cannot_write(where, "has activation scales, which need calibration")
    headers = {
        key: Zeros(tensor.dtype, tensor.shape) if key.endswith(".weight_shape") else tensor
        for key, tensor in saved.items()
    }
    decoded, _ = dequantize.decode(headers, config, "float32", where)
    formats = {
        key: interned(_describe_weight(key, _find_matrix(tensor), saved, settings, where))
        for key, tensor in decoded.items()
        if tensor is not headers.get(key)
    }
    config_keys = {key: config[key] for key in _KEYS if key in config}
    text_config = get_text_config(config)
    if text_config is not config and any(key in text_config for key in _KEYS):
        config_keys["text_config"] = {key: text_config[key] for key in _KEYS if key in text_config}
    return BaseQuantization(config_keys, formats)


def _find_matrix(tensor: Tensor) -> Decoded:
    """Return the quantised matrix that a decoded weight is, or that its first expert is."""
    if isinstance(tensor, Stack | Cast):
        return _find_matrix(tensor.parts[0] if isinstance(tensor, Stack) else tensor.base)
    assert isinstance(tensor, Computed) and isinstance(tensor.matrix, Decoded)
    return tensor.matrix


def _describe_weight(
    key: str, matrix: Decoded, saved: Tensors, settings: Config, where: str
) -> WeightFormat:
    assert matrix.scales is not None
    cell = matrix.cell
    if matrix.form == "fp8":
        block_size = settings.get("weight_block_size")
        if settings["quant_method"] != "fp8" or not block_size or matrix.codes.dtype != fp8.DTYPE:
            raise _cannot_write(where, f"has {key} in another kind of FP8")
        cell = block_size[0], block_size[1]
    if matrix.form == "int4" and (matrix.zero_points or cell[0] > 1 or cell[1] % 8):
        raise _cannot_write(where, f"has {key} in another kind of INT4")
    if max(cell) > _LARGEST_CELL:
        raise _cannot_write(where, f"has one scale for {cell[0]} x {cell[1]} values of {key}")

    def find_template(templates: tuple[str, ...]) -> str:
        names = {"key": key, "module": key.removesuffix(".weight")}
        return next(each for each in templates if each.format_map(names) in saved)

    power_of_two = matrix.scales.dtype in EXPONENT_DTYPES or settings.get("scale_fmt") == "ue8m0"
    shape = saved.get(f"{key}_shape")
    return WeightFormat(
        Encoding(matrix.form, cell, matrix.scales.dtype, power_of_two),
        codes_key=find_template(("{key}", "{key}_packed", "{key}_blocks")),
        codes_dtype=matrix.codes.dtype,
        scales_key=find_template(_SCALE_KEYS),
        shape_dtype=shape.dtype if shape else "",
    )


def _cannot_write(where: str, finding: str) -> CkptflowError:
    return CkptflowError(
        f"target.quantize=base writes block FP8, MXFP4, and symmetric INT4 in groups of up to "
        f"{_LARGEST_CELL}, but {where} {finding}. Name a format, such as target.quantize=fp8."
    )
