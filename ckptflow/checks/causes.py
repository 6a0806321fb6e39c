"""Finds the likely cause of tensors that differ, among the usual mistakes of converters."""

from collections import Counter

import xxhash

from ckptflow.base.errors import CkptflowError, is_retryable, join_first_few
from ckptflow.checks.fingerprint import digest_all
from ckptflow.model.architecture import Architecture, name_pattern
from ckptflow.tensors.digest import Digests
from ckptflow.tensors.dtypes import FLOATS, as_bytes
from ckptflow.tensors.operations import cast, rotary
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader

Tensors = dict[str, Tensor]
_FUSION_MISTAKES = {
    ("q", "k", "v"): "QKV is not interleaved the same way: rows have moved among q, k and v",
    ("gate", "up"): "gate and up were cut after joining: rows have moved between them",
}


def diagnose(
    a: Tensors, b: Tensors, unequal: list[str], digests: Digests, arch: Architecture
) -> list[str]:
    """Return a sentence for each usual converter mistake that explains some differing tensors.

    ``a`` and ``b`` are the two models' tensors, and ``unequal`` names those that differ.
    """
    names = [name for name in unequal if a[name].shape == b[name].shape]
    causes = []
    only_cast = [name for name in names if _differ_only_by_cast(a[name], b[name])]
    if only_cast:
        first = only_cast[0]
        causes.append(
            f"a mere dtype cast ({a[first].dtype} and {b[first].dtype}) explains "
            f"{len(only_cast)} of {len(unequal)} differing tensors"
        )
    unexplained = [name for name in names if name not in only_cast]
    pairs = {name: _cast_to_narrower_dtype(a[name], b[name]) for name in unexplained}
    moved = _find_moved_tensors(pairs, digests)
    if moved:
        name_in_b, name_in_a = next(iter(moved.items()))
        same_layer = name_in_b.split(".experts.")[0] == name_in_a.split(".experts.")[0]
        what = "experts" if same_layer else "layers"
        causes.append(f"{what} are in the wrong order: B's {name_in_b} is A's {name_in_a}")
    # A converter makes one mistake in every layer, so the first tensor of each kind is enough.
    examples: dict[str, str] = {}
    for name in unexplained:
        if name not in moved and a[name].shape:
            examples.setdefault(name_pattern(name), name)
    return causes + _diagnose_row_order(a, b, list(examples.values()), arch.rotary_tensors())


def _differ_only_by_cast(one: Tensor, other: Tensor) -> bool:
    if one.dtype == other.dtype or one.dtype not in FLOATS or other.dtype not in FLOATS:
        return False
    return _is_cast_of(one, other) or _is_cast_of(other, one)


def _cast_to_narrower_dtype(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Return both tensors in the narrower dtype, so that an added cast does not hide a mistake."""
    dtype = min(one, other, key=lambda tensor: tensor.nbytes).dtype
    return (cast(one, dtype, ""), cast(other, dtype, "")) if dtype in FLOATS else (one, other)


def _find_moved_tensors(
    pairs: dict[str, tuple[Tensor, Tensor]], cached_digests: Digests
) -> dict[str, str]:
    """Map each tensor of B that A has in another layer or expert to its name in A.

    ``pairs`` has A's and B's tensor for each name. ``cached_digests`` need not be computed again.
    """
    undigested = (
        tensor for pair in pairs.values() for tensor in pair if tensor not in cached_digests
    )
    try:
        digests = {**cached_digests, **digest_all(undigested)}
    except CkptflowError as error:  # a value does not fit the narrower dtype
        if is_retryable(error):
            raise
        return {}
    names_in_a = {(name_pattern(name), digests[a]): name for name, (a, _) in pairs.items()}
    moved = {}
    for name, (_, b) in pairs.items():
        name_in_a = names_in_a.get((name_pattern(name), digests[b]))
        if name_in_a and name_in_a != name:
            moved[name] = name_in_a
    return moved


def _is_cast_of(source: Tensor, result: Tensor) -> bool:
    """Return whether casting ``source`` to the dtype of ``result`` gives ``result`` exactly."""
    recast = cast(source, result.dtype, "")
    try:
        digests = digest_all([recast, result])
    except CkptflowError as error:  # it overflows
        if is_retryable(error):
            raise
        return False
    return digests[recast] == digests[result]


def _diagnose_row_order(
    a: Tensors, b: Tensors, names: list[str], head_sizes: dict[str, int]
) -> list[str]:
    """Return the likely causes for matrices that have the same rows in A and B, in another order.

    ``head_sizes`` has the head size of each tensor whose row order depends on the RoPE convention.
    """
    causes: list[str] = []
    reordered = []
    for name in names:
        if len(a[name].shape) != 2:
            continue
        narrowed, _ = _cast_to_narrower_dtype(a[name], b[name])
        dtype = narrowed.dtype
        if dtype not in FLOATS:
            dtype = "keep"

        def row_hashes(tensor: Tensor, dtype: str = dtype) -> list[int]:
            return _row_digests(cast(tensor, dtype, ""))

        try:
            rows_of_b = row_hashes(b[name])
            layer, _, kind = name.rpartition(".")
            if name in head_sizes and any(
                row_hashes(rotary(a[name], head_sizes[name], to_halves)) == rows_of_b
                for to_halves in (True, False)
            ):
                causes.append("q and k rows are in the other rotary order")
            elif Counter(row_hashes(a[name])) == Counter(rows_of_b):
                reordered.append(name)
            for fused_kinds, cause in _FUSION_MISTAKES.items():
                fused_names = [f"{layer}.{each}" for each in fused_kinds]
                if kind in fused_kinds and all(each in a and each in b for each in fused_names):
                    in_a = [Counter(row_hashes(a[each])) for each in fused_names]
                    in_b = [Counter(row_hashes(b[each])) for each in fused_names]
                    # The matrices differ one by one, but together they have the same rows.
                    if in_a != in_b and sum(in_a, Counter()) == sum(in_b, Counter()):
                        causes.append(cause)
        except CkptflowError as error:  # a value does not fit the narrower dtype
            if is_retryable(error):
                raise
            continue
    if reordered:
        causes.append(
            "rows are in another order, as when heads or ranks are swapped: "
            f"{join_first_few(reordered)}"
        )
    return list(dict.fromkeys(causes))


def _row_digests(matrix: Tensor) -> list[int]:
    with Reader() as reader:
        blocks = reader.stream(matrix)
        return [xxhash.xxh3_64_intdigest(as_bytes(row)) for block in blocks for row in block]
