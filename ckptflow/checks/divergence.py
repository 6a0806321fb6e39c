"""Finds and names the tensors that hold NaNs or infinities, as those of a run that diverged do."""

import re
from collections import Counter
from collections.abc import Mapping

from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.base.runner import Tick, no_tick
from ckptflow.base.units import count
from ckptflow.checks.fingerprint import canonical, combine, digest_all
from ckptflow.layouts.checkpoint import Model
from ckptflow.output.copies import Slab
from ckptflow.output.manifest import NonFinite
from ckptflow.output.slabs import Receipt
from ckptflow.tensors.non_finite import Counts
from ckptflow.tensors.recipes import Tensor

# Gemma 4's clipping bounds, and the attention masks that some models save.
_INFINITE_BY_DESIGN = re.compile(
    r"(.*\.)?((input|output)_(min|max)|(attn_|attention_|causal_)?mask|masked_bias)"
)


def by_name(tensors: Mapping[str, Tensor], found: Mapping[Tensor, Counts]) -> NonFinite:
    """Return the counts of each tensor that has any, without the infinities that are intended."""
    named = {}
    for name, tensor in tensors.items():
        counts = found.get(tensor, Counter())
        infinities = 0 if _INFINITE_BY_DESIGN.fullmatch(name) else counts["inf"]
        if counts["nan"] or infinities:
            named[name] = {"nan": counts["nan"], "inf": infinities}
    return named


def scan(tensors: Mapping[str, Tensor], tick: Tick = no_tick) -> NonFinite:
    """Read the tensors only to count."""
    found: dict[Tensor, Counts] = {}
    digest_all(tensors.values(), tick, found)
    return by_name(tensors, found)


def from_receipts(
    model: Model, slabs: list[Slab], receipts: list[Receipt], tick: Tick
) -> NonFinite:
    """Return what saving counted, by logical tensor.

    Where it found some in a fused or transposed tensor, that one's parts are read again to tell
    which has them.
    """
    if not any(receipt.non_finite for receipt in receipts):
        return {}
    tensors, found, suspects = canonical(model), {}, set[str]()
    for slab, receipt in zip(slabs, receipts, strict=True):
        for index, counts in receipt.non_finite.items():
            found[slab[index].made_from or slab[index].tensor] = Counter(counts)
            suspects.update(slab[index].parts)
    named = by_name(tensors, found) | scan({name: tensors[name] for name in suspects}, tick)
    return {name: named[name] for name in tensors if name in named}


def describe(found: NonFinite) -> list[str]:
    """Return the warning, if there is cause for one."""
    if not found:
        return []
    words = {"nan": "NaN", "inf": "infinite"}

    def describe_tensor(name: str) -> str:
        amounts = (f"{number:,} {words[kind]}" for kind, number in found[name].items() if number)
        return f"{name} ({' and '.join(amounts)})"

    names = join_first_few(map(describe_tensor, found), 8)
    return [f"Values are NaN or infinite in {count(len(found), 'tensor')}: {names}."]


def enforce(found: NonFinite, on_nan: str) -> None:
    if found and on_nan == "fail":
        raise CkptflowError(
            f"{describe(found)[0]} The run may have diverged. To convert it all the same, set "
            "source.on_nan=warn."
        )


def fingerprint_and_scan(model: Model, tick: Tick) -> tuple[str, NonFinite]:
    """Return a model's fingerprint and its counts, from one read."""
    tensors, found = canonical(model), dict[Tensor, Counts]()
    return combine(tensors, digest_all(tensors.values(), tick, found)), by_name(tensors, found)
