"""Decodes block FP8, MXFP4, and compressed-tensors' FP8 and INT4."""

import math
import re
from typing import Any, NamedTuple

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.model.config import config_value, format_setting, get_typed, is_enabled
from ckptflow.model.settings import Size
from ckptflow.quantization.skipped_modules import CompressedLists, check_skipped_modules
from ckptflow.tensors.dtypes import FLOATS, values
from ckptflow.tensors.recipes import (
    Computed,
    Decoded,
    Shape,
    Stored,
    Tensor,
    cast,
    reshape,
    select,
    stack,
    transpose,
)
from ckptflow.tensors.stream import Reader

Config = dict[str, Any]
Tensors = dict[str, Tensor]
_KEYS = ("quantization_config", "compression_config")
_METHODS = ("fp8", "mxfp4", "compressed-tensors")
_SCALES = (*FLOATS, "uint8", "float8_e8m0fnu")
_LEFT_OVER = re.compile(
    r".*(_scale|_scale_inv|_scales|_blocks|_zero_point|_packed|_g_idx|weight_shape)"
)
_WHOLE = limits.AXIS  # a cell that spans its axis


class Scheme(NamedTuple):
    form: str
    cell: tuple[int, int]
    symmetric: bool = True


def settings_in(config: Config, where: str) -> Config:
    """Empty unless the config says that its weights are quantised."""
    places = (config, get_typed(config, "text_config", dict, where))
    pick_settings = (get_typed(place, key, dict, where) for place in places for key in _KEYS)
    return next(filter(None, pick_settings), {})


def without_quantisation(config: Config) -> Config:
    plain = {key: value for key, value in config.items() if key not in _KEYS}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = {key: value for key, value in text.items() if key not in _KEYS}
    return plain


def method_of(settings: Config, where: str) -> str:
    if (method := settings.get("quant_method")) not in _METHODS:
        raise CkptflowError(
            f"{where} describes quantised weights with {format_setting('quant_method', method)}. "
            f"source.dequantize decodes only {', '.join(_METHODS)}. Convert the unquantised model."
        )
    return str(method)


def decode(saved: Tensors, config: Config, dtype: str, where: str) -> tuple[Tensors, int]:
    """The tensors with plain weights in place of codes and scales, and how many those are."""
    settings = settings_in(config, where)
    method = method_of(settings, where)
    schemes, left, decoded = _schemes(method, settings, where), dict(saved), {}
    lists = CompressedLists(settings, where) if method == "compressed-tensors" else None

    def find_schemes(name: str) -> set[Scheme]:
        groups = lists.find_groups(name) if lists else schemes
        return {schemes[group] for group in groups if group in schemes}

    with Reader() as reader:
        for key, codes in saved.items():
            name = key.removesuffix("_blocks").removesuffix("_packed")
            if method == "mxfp4" and key.endswith("_blocks"):
                experts = _mxfp4(key, codes, _take(left, key, f"{name}_scales"))
                decoded[name] = stack([transpose(cast(each, dtype, name)) for each in experts])
            elif method == "compressed-tensors" and key.endswith("weight_packed"):
                decoded[name] = cast(_int4(name, left, find_schemes(name), reader), dtype, name)
            elif method != "mxfp4" and codes.dtype in ("float8_e4m3fn", "float8_e5m2"):
                decoded[name] = _fp8(name, left, find_schemes(name), method, dtype)
            else:
                continue
            del left[key]
    # A model of no known family may have such names of its own, but not beside a decoded weight.
    modules = {name.rpartition(".")[0] for name in decoded}
    for key in filter(_LEFT_OVER.fullmatch, left):
        if (
            key.rpartition(".")[0] in modules
            or ".weight_" in key
            or key.endswith(("k_scale", "v_scale"))
        ):
            raise CkptflowError(
                f"{where}: {key} is a part of a quantisation that source.dequantize cannot decode. "
                "Convert the unquantised model."
            )
    if both := decoded.keys() & left.keys():
        raise CkptflowError(f"{where}: {min(both)} is there both quantised and not.")
    if lists:
        lists.check_plain(left, decoded, config)
    else:
        check_skipped_modules(settings, left, decoded, config, where)
    return left | decoded, len(decoded)


def _schemes(method: str, settings: Config, where: str) -> dict[str, Scheme]:
    """Return the scheme of each group that quantises weights."""
    if method == "fp8":
        block = config_value(settings, "weight_block_size", tuple[Size, Size] | None, where=where)
        return {method: Scheme("fp8", block or (_WHOLE, _WHOLE))}
    for key in ("sparsity_config", "moe_sparsity_config", "transform_config"):
        if is_enabled(settings.get(key)):
            raise CkptflowError(f"{where} has a {key}, which source.dequantize cannot undo.")
    groups = config_value(settings, "config_groups", dict[str, dict[str, Any]], {}, where)
    weights = {name: get_typed(group, "weights", dict, where) for name, group in groups.items()}
    return {name: _scheme(each, where) for name, each in weights.items() if each}


def _scheme(weights: Config, where: str) -> Scheme:
    kind, strategy = (
        f"{weights.get('type')!s:.20}{weights.get('num_bits')!s:.9}",
        weights.get("strategy"),
    )
    if kind not in ("float8", "int4") or strategy not in ("tensor", "channel", "group", "block"):
        raise CkptflowError(
            f"{where} has {kind} weights with {format_setting('strategy', strategy)}. source.dequantize "
            "decodes compressed-tensors' FP8 and INT4, by tensor, channel, group or block."
        )
    cell = (_WHOLE if strategy == "tensor" else 1, _WHOLE)
    if strategy == "group":
        cell = (1, config_value(weights, "group_size", Size, where=where))
    elif strategy == "block":
        cell = config_value(weights, "block_structure", tuple[Size, Size], where=where)
    return Scheme(
        "fp8" if kind == "float8" else "int4", cell, weights.get("symmetric") is not False
    )


def _take(left: Tensors, owner: str, *spellings: str) -> Tensor:
    for key in spellings:
        if key in left:
            return left.pop(key)
    raise CkptflowError(f"{owner} is quantised, but its {spellings[0]} is missing.")


def _cells(shape: Shape, cell: Shape) -> Shape:
    return tuple(math.ceil(length / size) for length, size in zip(shape, cell, strict=True))


def _scheme_for(name: str, shape: Shape, scales: Tensor, form: str, schemes: set[Scheme]) -> Scheme:
    """Cells are as the config says. Dividing the shapes would be wrong where the last is ragged."""
    fitting = {
        each._replace(cell=(min(each.cell[0], shape[0]), min(each.cell[1], shape[1])))
        for each in schemes
        if each.form == form and _cells(shape, each.cell) == scales.shape
    }
    if len(fitting) != 1 or scales.dtype not in _SCALES or not math.prod(shape):
        raise CkptflowError(
            f"{name} has the shape {list(shape)} and {list(scales.shape)} scales of "
            f"{scales.dtype}, which fit {'several' if len(fitting) > 1 else 'none'} of the {form} "
            "schemes that its quantization_config has for it."
        )
    return fitting.pop()


def _as_matrix(name: str, tensor: Tensor) -> Tensor:
    if len(tensor.shape) != 2 and tensor.size == 1 and isinstance(tensor, Stored):
        return reshape(tensor, (1, 1))
    if len(tensor.shape) != 2:
        raise CkptflowError(f"{name} has a part of shape {list(tensor.shape)}; expected a matrix.")
    return tensor


def _fp8(name: str, left: Tensors, schemes: set[Scheme], method: str, dtype: str) -> Tensor:
    """Despite the name, ``scale_inv`` is multiplied by."""

    def matrix(codes: Tensor, scales: Tensor) -> Tensor:
        codes, scales = _as_matrix(name, codes), _as_matrix(name, scales)
        cell = _scheme_for(name, codes.shape, scales, "fp8", schemes).cell
        decoded: Tensor = Computed("float32", codes.shape, Decoded("fp8", codes, scales, cell))
        if method == "compressed-tensors":
            decoded = _in_dtype_of(scales, decoded, name)
        return cast(decoded, dtype, name)

    codes, scales = left[name], _take(left, name, f"{name}_scale_inv", f"{name}_scale")
    if len(codes.shape) == 3 and codes.size and scales.shape[:1] == codes.shape[:1]:
        experts = _experts(name, codes)
        return stack([matrix(select(codes, number), select(scales, number)) for number in experts])
    return matrix(codes, scales)


def _experts(name: str, codes: Tensor) -> range:
    limits.enforce(f"The number of experts in {name}", codes.shape[0], limits.REPEATS)
    return range(codes.shape[0])


def _in_dtype_of(scales: Tensor, decoded: Tensor, name: str) -> Tensor:
    """compressed-tensors computes in that."""
    narrower = scales.dtype in ("float16", "bfloat16")
    return cast(decoded, scales.dtype, name) if narrower else decoded


def _int4(name: str, left: Tensors, schemes: set[Scheme], reader: Reader) -> Tensor:
    codes, scales = (
        _as_matrix(name, t) for t in (left[f"{name}_packed"], _take(left, name, f"{name}_scale"))
    )
    pick_settings = _take(left, name, f"{name}_shape")
    if (
        codes.dtype != "int32"
        or pick_settings.shape != (2,)
        or pick_settings.dtype not in ("int32", "int64")
    ):
        raise CkptflowError(f"{name}_packed is not int32 with a {name}_shape of two numbers.")
    shape = tuple(map(int, values(reader.read(pick_settings), pick_settings.dtype)))
    if shape == (0, 0):  # a dry run has only the headers
        shape = codes.shape[0], 8 * codes.shape[1]
    if _cells(shape, (1, 8)) != codes.shape:
        raise CkptflowError(
            f"{name}_packed has the shape {list(codes.shape)}, and not {list(shape)} / 8."
        )
    scheme, zero_points = _scheme_for(name, shape, scales, "int4", schemes), None
    if not scheme.symmetric:
        zero_points = _take(left, name, f"{name}_zero_point")
        expected = _cells(shape, (8, scheme.cell[1]))
        if (zero_points.dtype, zero_points.shape, scheme.cell[0]) != ("int32", expected, 1):
            raise CkptflowError(f"{name}_zero_point is not {list(expected)} of packed int32.")
    matrix = Decoded("int4", codes, scales, scheme.cell, zero_points)
    return _in_dtype_of(scales, Computed("float32", shape, matrix), name)


def _mxfp4(key: str, codes: Tensor, scales: Tensor) -> list[Tensor]:
    """Each expert's matrix, outputs by inputs. Sixteen bytes hold the 32 codes of a cell."""
    fits = len(scales.shape) == 3 and codes.size and codes.shape == (*scales.shape, 16)
    if not (fits and codes.dtype == scales.dtype == "uint8" and isinstance(codes, Stored)):
        raise CkptflowError(
            f"{key} is {list(codes.shape)} of {codes.dtype}, with {list(scales.shape)} scales; "
            "MXFP4 has 16 bytes for each scale, by expert, row and cell."
        )
    experts, rows, cells = scales.shape
    codes = reshape(codes, (experts, rows, 16 * cells))
    matrices = (
        Decoded("mxfp4", select(codes, n), select(scales, n), (1, 32)) for n in _experts(key, codes)
    )
    return [Computed("float32", (rows, 32 * cells), matrix) for matrix in matrices]
