"""Decodes block FP8, MXFP4, a mixture of the two, and compressed-tensors' FP8 and INT4."""

import math
import re
from typing import Any, NamedTuple

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.model.config import config_value, format_setting, get_typed, is_enabled
from ckptflow.model.settings import Size
from ckptflow.quantization.skipped_modules import CompressedLists, check_skipped_modules
from ckptflow.tensors.dtypes import FLOATS, values
from ckptflow.tensors.operations import cast, reshape, select, stack, transpose
from ckptflow.tensors.recipes import Computed, Decoded, Shape, Stored, Tensor
from ckptflow.tensors.stream import Reader

Config = dict[str, Any]
Tensors = dict[str, Tensor]
CONFIG_KEYS = ("quantization_config", "compression_config")
EXPERT_DTYPE = "expert_dtype"  # beside an fp8 method, it may say that the experts are in MXFP4
_METHODS = ("fp8", "mxfp4", "compressed-tensors")
_KINDS = ("float8", "int4")  # of compressed-tensors
_CANNOT_UNDO = ("sparsity_config", "moe_sparsity_config", "transform_config")
_SCALE_DTYPES = (*FLOATS, "uint8", "float8_e8m0fnu")
_QUANTISATION_TENSOR = re.compile(
    r".*(_scale|_scale_inv|_scales|_blocks|_zero_point|_packed|_g_idx|weight_shape)"
)
_WHOLE_AXIS = limits.AXIS  # a block size that spans its whole axis


class Scheme(NamedTuple):
    form: str  # "fp8" or "int4"
    block: tuple[int, int]  # the rows and columns that share one scale
    symmetric: bool = True


def settings_in(config: Config, where: str) -> Config:
    """Return the config's quantization_config, or an empty dict if it has none."""
    for section in (config, get_typed(config, "text_config", dict, where)):
        for key in CONFIG_KEYS:
            if settings := get_typed(section, key, dict, where):
                return settings
    return {}


def without_quantisation(config: Config) -> Config:
    plain = {key: config[key] for key in config if key not in (*CONFIG_KEYS, EXPERT_DTYPE)}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = {key: value for key, value in text.items() if key not in CONFIG_KEYS}
    return plain


def method_of(settings: Config, where: str) -> str:
    """Return the quant_method, refusing one that cannot be decoded."""
    if (method := settings.get("quant_method")) not in _METHODS:
        raise CkptflowError(
            f"{where} describes quantised weights with {format_setting('quant_method', method)}. "
            f"source.dequantize decodes only {', '.join(_METHODS)}. Convert the unquantised model."
        )
    return str(method)


def is_decodable(settings: Config) -> bool:
    """Return whether a quantization_config names only methods and types that can be decoded."""
    if any(is_enabled(settings.get(key)) for key in _CANNOT_UNDO):
        return False
    groups = settings.get("config_groups")
    schemes = groups.values() if isinstance(groups, dict) else ()
    weights = (each.get("weights") for each in schemes if isinstance(each, dict))
    kinds = {_kind_of(each) for each in weights if isinstance(each, dict)}
    has_cache_scales = is_enabled(settings.get("kv_cache_scheme"))
    return settings.get("quant_method") in _METHODS and kinds <= {*_KINDS} and not has_cache_scales


def decode(saved: Tensors, config: Config, dtype: str, where: str) -> tuple[Tensors, int]:
    """Return the tensors with the quantised weights decoded, and the number of those weights.

    ``dtype`` is that of the decoded weights, and ``where`` names the checkpoint in messages.
    """
    settings = settings_in(config, where)
    method = method_of(settings, where)
    schemes = _read_schemes(method, settings, where)
    has_fp4 = method == "fp8" and settings.get(EXPERT_DTYPE, config.get(EXPERT_DTYPE)) == "fp4"
    remaining = dict(saved)  # decoding a weight removes it, and its scales, from here
    decoded: Tensors = {}
    module_lists = CompressedLists(settings, where) if method == "compressed-tensors" else None

    def find_schemes(name: str) -> set[Scheme]:
        """Return the schemes of the config_groups that may have quantised this weight."""
        groups = module_lists.find_groups(name) if module_lists else schemes
        return {schemes[group] for group in groups if group in schemes}

    with Reader() as reader:
        for key, codes in saved.items():
            name = key.removesuffix("_blocks").removesuffix("_packed")
            if method == "mxfp4" and key.endswith("_blocks"):
                scales = _pop_required(remaining, key, f"{name}_scales")
                experts = _decode_mxfp4(key, codes, scales)
                # Unquantised, the fused experts are stored inputs by outputs.
                decoded[name] = stack([transpose(cast(expert, dtype, name)) for expert in experts])
            elif has_fp4 and codes.dtype == "int8" and ".experts." in key:
                scales = _pop_required(remaining, key, *_list_scale_keys(key))
                decoded[name] = cast(_decode_fp4_matrix(key, codes, scales), dtype, name)
            elif method == "compressed-tensors" and key.endswith("weight_packed"):
                decoded[name] = cast(
                    _decode_int4(name, remaining, find_schemes(name), reader), dtype, name
                )
            elif method != "mxfp4" and codes.dtype in ("float8_e4m3fn", "float8_e5m2"):
                decoded[name] = _decode_fp8(name, remaining, find_schemes(name), method, dtype)
            else:
                continue
            del remaining[key]
    _refuse_undecoded(remaining, decoded, where)
    if both := decoded.keys() & remaining.keys():
        raise CkptflowError(f"{where}: {min(both)} is there both quantised and not.")
    if module_lists:
        module_lists.check_unquantised(remaining, decoded, config)
    else:
        check_skipped_modules(settings, remaining, decoded, config, where)
    return remaining | decoded, len(decoded)


def _refuse_undecoded(remaining: Tensors, decoded: Tensors, where: str) -> None:
    """Refuse scales, zero points and the like that no decoded weight used."""
    # An unsupported architecture may have its own tensors named *_scale and so on, but not in the
    # module of a decoded weight.
    modules = {name.rpartition(".")[0] for name in decoded}
    for key in filter(_QUANTISATION_TENSOR.fullmatch, remaining):
        is_beside_decoded = key.rpartition(".")[0] in modules
        if is_beside_decoded or ".weight_" in key or key.endswith(("k_scale", "v_scale")):
            raise CkptflowError(
                f"{where}: {key} is a part of a quantisation that source.dequantize cannot decode. "
                "Convert the unquantised model."
            )


def _read_schemes(method: str, settings: Config, where: str) -> dict[str, Scheme]:
    """Return the scheme of each entry of config_groups that quantises weights, by its name.

    The fp8 method has no config_groups, so its one scheme is under "fp8".
    """
    if method == "fp8":
        block_size = config_value(
            settings, "weight_block_size", tuple[Size, Size] | None, where=where
        )
        return {method: Scheme("fp8", block_size or (_WHOLE_AXIS, _WHOLE_AXIS))}
    for key in _CANNOT_UNDO:
        if is_enabled(settings.get(key)):
            raise CkptflowError(f"{where} has a {key}, which source.dequantize cannot undo.")
    groups = config_value(settings, "config_groups", dict[str, dict[str, Any]], {}, where)
    weights = {name: get_typed(group, "weights", dict, where) for name, group in groups.items()}
    return {name: _parse_scheme(each, where) for name, each in weights.items() if each}


def _kind_of(weights: Config) -> str:
    """Return a name such as "float8" or "int4". Its length is capped, since messages quote it."""
    return f"{weights.get('type')!s:.20}{weights.get('num_bits')!s:.9}"


def _parse_scheme(weights: Config, where: str) -> Scheme:
    """Return the scheme that the ``weights`` entry of a compressed-tensors group describes."""
    kind, strategy = _kind_of(weights), weights.get("strategy")
    if kind not in _KINDS or strategy not in ("tensor", "channel", "group", "block"):
        raise CkptflowError(
            f"{where} has {kind} weights with {format_setting('strategy', strategy)}. "
            "source.dequantize decodes compressed-tensors' FP8 and INT4, by tensor, channel, "
            "group or block."
        )
    block = (_WHOLE_AXIS if strategy == "tensor" else 1, _WHOLE_AXIS)
    if strategy == "group":
        block = (1, config_value(weights, "group_size", Size, where=where))
    elif strategy == "block":
        block = config_value(weights, "block_structure", tuple[Size, Size], where=where)
    form = "fp8" if kind == "float8" else "int4"
    return Scheme(form, block, symmetric=weights.get("symmetric") is not False)


def _pop_required(remaining: Tensors, weight_name: str, *keys: str) -> Tensor:
    """Remove and return the first of ``keys`` that is present, or refuse the quantised weight."""
    for key in keys:
        if key in remaining:
            return remaining.pop(key)
    raise CkptflowError(f"{weight_name} is quantised, but its {keys[0]} is missing.")


def _list_scale_keys(name: str) -> tuple[str, ...]:
    """Return the keys that a weight's scales may have. The last is DeepSeek-V4's."""
    return f"{name}_scale_inv", f"{name}_scale", name.removesuffix("weight") + "scale"


def _count_blocks(shape: Shape, block: Shape) -> Shape:
    """Return the number of blocks along each axis, counting a partial last block."""
    return tuple(math.ceil(length / size) for length, size in zip(shape, block, strict=True))


def _select_scheme(
    name: str, shape: Shape, scales: Tensor, form: str, schemes: set[Scheme]
) -> Scheme:
    """Return the one configured scheme whose blocks give the shape of the scales.

    Dividing the shapes instead would give a wrong block size where the last block is partial.
    """
    # Blocks are clipped to the weight's shape, so that equivalent schemes count as one.
    fitting = {
        scheme._replace(block=(min(scheme.block[0], shape[0]), min(scheme.block[1], shape[1])))
        for scheme in schemes
        if scheme.form == form and _count_blocks(shape, scheme.block) == scales.shape
    }
    if len(fitting) != 1 or scales.dtype not in _SCALE_DTYPES or not math.prod(shape):
        raise CkptflowError(
            f"{name} has the shape {list(shape)} and {list(scales.shape)} scales of "
            f"{scales.dtype}, which fit {'several' if len(fitting) > 1 else 'none'} of the {form} "
            "schemes that its quantization_config has for it."
        )
    return fitting.pop()


def _as_matrix(name: str, tensor: Tensor) -> Tensor:
    """Return the tensor as a matrix. A single value, such as a per-tensor scale, is 1 x 1."""
    if len(tensor.shape) != 2 and tensor.size == 1 and isinstance(tensor, Stored):
        return reshape(tensor, (1, 1))
    if len(tensor.shape) != 2:
        raise CkptflowError(f"{name} has a part of shape {list(tensor.shape)}; expected a matrix.")
    return tensor


def _decode_fp8(
    name: str, remaining: Tensors, schemes: set[Scheme], method: str, dtype: str
) -> Tensor:
    """Decode an FP8 matrix or fused experts, and remove the scales from ``remaining``.

    Despite its name, ``scale_inv`` multiplies.
    """

    def decode_matrix(codes: Tensor, scales: Tensor) -> Tensor:
        codes, scales = _as_matrix(name, codes), _as_matrix(name, scales)
        block = _select_scheme(name, codes.shape, scales, "fp8", schemes).block
        decoded: Tensor = Computed("float32", codes.shape, Decoded("fp8", codes, scales, block))
        if method == "compressed-tensors":
            decoded = _round_to_scale_dtype(scales, decoded, name)
        return cast(decoded, dtype, name)

    codes = remaining[name]
    scales = _pop_required(remaining, name, *_list_scale_keys(name))
    if len(codes.shape) == 3 and codes.size and scales.shape[:1] == codes.shape[:1]:
        experts = _list_experts(name, codes)
        return stack(
            [decode_matrix(select(codes, number), select(scales, number)) for number in experts]
        )
    return decode_matrix(codes, scales)


def _list_experts(name: str, codes: Tensor) -> range:
    limits.enforce(f"The number of experts in {name}", codes.shape[0], limits.REPEATS)
    return range(codes.shape[0])


def _round_to_scale_dtype(scales: Tensor, decoded: Tensor, name: str) -> Tensor:
    """Round to the dtype of the scales, in which compressed-tensors computes."""
    is_16_bit = scales.dtype in ("float16", "bfloat16")
    return cast(decoded, scales.dtype, name) if is_16_bit else decoded


def _decode_int4(name: str, remaining: Tensors, schemes: set[Scheme], reader: Reader) -> Tensor:
    """Decode a compressed-tensors INT4 weight, which packs 8 values into each int32.

    Its scales, shape and zero points are removed from ``remaining``.
    """
    codes = remaining[f"{name}_packed"]
    scales = _pop_required(remaining, name, f"{name}_scale")
    codes, scales = _as_matrix(name, codes), _as_matrix(name, scales)
    stored_shape = _pop_required(remaining, name, f"{name}_shape")
    if (
        codes.dtype != "int32"
        or stored_shape.shape != (2,)
        or stored_shape.dtype not in ("int32", "int64")
    ):
        raise CkptflowError(f"{name}_packed is not int32 with a {name}_shape of two numbers.")
    shape = tuple(map(int, values(reader.read(stored_shape), stored_shape.dtype)))
    if shape == (0, 0):  # a dry run has only the headers, so the values read as zeros
        shape = codes.shape[0], 8 * codes.shape[1]
    if _count_blocks(shape, (1, 8)) != codes.shape:
        raise CkptflowError(
            f"{name}_packed has the shape {list(codes.shape)}, and not {list(shape)} / 8."
        )
    scheme = _select_scheme(name, shape, scales, "int4", schemes)
    zero_points = None
    if not scheme.symmetric:
        zero_points = _pop_required(remaining, name, f"{name}_zero_point")
        # Zero points are packed 8 to an int32 too, but along the rows.
        expected = _count_blocks(shape, (8, scheme.block[1]))
        if (zero_points.dtype, zero_points.shape, scheme.block[0]) != ("int32", expected, 1):
            raise CkptflowError(f"{name}_zero_point is not {list(expected)} of packed int32.")
    matrix = Decoded("int4", codes, scales, scheme.block, zero_points)
    return _round_to_scale_dtype(scales, Computed("float32", shape, matrix), name)


def _decode_fp4_matrix(key: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Decode one MXFP4 matrix, which has two codes in each byte and a scale for every 32."""
    fits = len(scales.shape) == 2 and codes.shape == (scales.shape[0], 16 * scales.shape[1])
    if not (fits and codes.size and scales.dtype in _SCALE_DTYPES):
        raise CkptflowError(
            f"{key} is {list(codes.shape)} of int8, with {list(scales.shape)} scales of "
            f"{scales.dtype}; FP4 has 16 bytes of a row for each scale."
        )
    shape = (codes.shape[0], 2 * codes.shape[1])
    return Computed("float32", shape, Decoded("mxfp4", codes, scales, (1, 32)))


def _decode_mxfp4(key: str, codes: Tensor, scales: Tensor) -> list[Tensor]:
    """Return each expert's matrix, outputs by inputs. A block's 32 codes take 16 bytes."""
    fits = len(scales.shape) == 3 and codes.size and codes.shape == (*scales.shape, 16)
    if not (fits and codes.dtype == scales.dtype == "uint8" and isinstance(codes, Stored)):
        raise CkptflowError(
            f"{key} is {list(codes.shape)} of {codes.dtype}, with {list(scales.shape)} scales; "
            "MXFP4 has 16 bytes for each scale, by expert, row and cell."
        )
    experts, rows, blocks = scales.shape
    codes = reshape(codes, (experts, rows, 16 * blocks))
    matrices = (
        Decoded("mxfp4", select(codes, expert), select(scales, expert), (1, 32))
        for expert in _list_experts(key, codes)
    )
    return [Computed("float32", (rows, 32 * blocks), matrix) for matrix in matrices]
