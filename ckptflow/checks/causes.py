"""Recognises the usual mistakes of converters in tensors that differ."""

from collections import Counter

import xxhash

from ckptflow.base.errors import CkptflowError, some
from ckptflow.checks.fingerprint import digest_all
from ckptflow.model.architecture import Architecture, name_pattern
from ckptflow.tensors.digest import Digests
from ckptflow.tensors.dtypes import FLOATS, as_bytes
from ckptflow.tensors.recipes import Tensor, cast, rotary
from ckptflow.tensors.stream import Reader

Tensors = dict[str, Tensor]
_FUSED = {
    ("q", "k", "v"): "QKV is not interleaved the same way: rows have moved among q, k and v",
    ("gate", "up"): "gate and up were cut after joining: rows have moved between them",
}


def diagnose(
    a: Tensors, b: Tensors, unequal: list[str], digests: Digests, arch: Architecture
) -> list[str]:
    names = [name for name in unequal if a[name].shape == b[name].shape]
    causes = []
    retyped = [
        n for n in names if a[n].dtype != b[n].dtype and {a[n].dtype, b[n].dtype} <= {*FLOATS}
    ]
    if recast := [n for n in retyped if _cast_gives(a[n], b[n]) or _cast_gives(b[n], a[n])]:
        first = recast[0]
        causes.append(
            f"a mere dtype cast ({a[first].dtype} and {b[first].dtype}) explains "
            f"{len(recast)} of {len(unequal)} differing tensors"
        )
    unexplained = [name for name in names if name not in recast]
    if moved := _moved_tensors({n: _narrowed(a[n], b[n]) for n in unexplained}, digests):
        name, home = next(iter(moved.items()))
        what = "experts" if name.split(".experts.")[0] == home.split(".experts.")[0] else "layers"
        causes.append(f"{what} are in the wrong order: B's {name} is A's {home}")
    # A converter makes one mistake in every layer, so the first tensor of each kind is enough.
    examples: dict[str, str] = {}
    for name in (n for n in unexplained if n not in moved and a[n].shape):
        examples.setdefault(name_pattern(name), name)
    return causes + _moved_rows(a, b, list(examples.values()), arch.rotary_tensors())


def _narrowed(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the narrower dtype, so that a cast on top does not hide a mistake."""
    dtype = min(one, other, key=lambda tensor: tensor.nbytes).dtype
    return (cast(one, dtype, ""), cast(other, dtype, "")) if dtype in FLOATS else (one, other)


def _moved_tensors(pairs: dict[str, tuple[Tensor, Tensor]], known: Digests) -> dict[str, str]:
    """For each tensor of B that A holds in another layer or expert, its name in A."""
    try:
        digests = {
            **known,
            **digest_all(t for two in pairs.values() for t in two if t not in known),
        }
    except CkptflowError:  # a value does not fit the narrower dtype
        return {}
    homes = {(name_pattern(name), digests[ours]): name for name, (ours, _) in pairs.items()}
    found = {name: homes.get((name_pattern(name), digests[b])) for name, (_, b) in pairs.items()}
    return {name: home for name, home in found.items() if home and home != name}


def _cast_gives(source: Tensor, result: Tensor) -> bool:
    recast = cast(source, result.dtype, "")
    try:
        digests = digest_all([recast, result])
    except CkptflowError:  # it overflows
        return False
    return digests[recast] == digests[result]


def _moved_rows(a: Tensors, b: Tensors, names: list[str], head_sizes: dict[str, int]) -> list[str]:
    causes: list[str] = []
    reordered = []
    for name in (name for name in names if len(a[name].shape) == 2):
        dtype = _narrowed(a[name], b[name])[0].dtype
        if dtype not in FLOATS:
            dtype = "keep"

        def rows(tensor: Tensor, dtype: str = dtype) -> list[int]:
            return _row_digests(cast(tensor, dtype, ""))

        try:
            theirs, (layer, _, kind) = rows(b[name]), name.rpartition(".")
            if name in head_sizes and any(
                rows(rotary(a[name], head_sizes[name], way)) == theirs for way in (True, False)
            ):
                causes.append("q and k rows are in the other rotary order")
            elif Counter(rows(a[name])) == Counter(theirs):
                reordered.append(name)
            for kinds, cause in _FUSED.items():
                group = [f"{layer}.{each}" for each in kinds]
                if kind in kinds and all(n in a and n in b for n in group):
                    before, after = ([Counter(rows(side[n])) for n in group] for side in (a, b))
                    if before != after and sum(before, Counter()) == sum(after, Counter()):
                        causes.append(cause)
        except CkptflowError:  # a value does not fit the narrower dtype
            continue
    if reordered:
        causes.append(
            f"rows are in another order, as when heads or ranks are swapped: {some(reordered)}"
        )
    return list(dict.fromkeys(causes))


def _row_digests(matrix: Tensor) -> list[int]:
    with Reader() as reader:
        blocks = reader.stream(matrix)
        return [xxhash.xxh3_64_intdigest(as_bytes(row)) for block in blocks for row in block]
