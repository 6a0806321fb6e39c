"""Whether two checkpoints, in any two layouts, hold the same model."""

import math
import re
from collections import Counter, defaultdict
from typing import Any

from msgspec import Struct

from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Tick, no_tick
from ckptflow.base.threads import on_threads
from ckptflow.checks import causes, offsets
from ckptflow.checks.distance import distance, sum_of_squares
from ckptflow.checks.fingerprint import canonical, digest_all
from ckptflow.layouts.checkpoint import Description, Model
from ckptflow.model.rope import SCALING_SETTINGS
from ckptflow.source.settings import REPLICA_TOLERANCE
from ckptflow.tensors.recipes import Shifted, Tensor, narrow
from ckptflow.tensors.stream import Reader
from ckptflow.tokenizers.vocabulary import is_padding

# How a model is labelled or stored, and not what it computes.
_NO_DIFFERENCE = (
    "model_type",
    "shared",
    "tied_embeddings",
    "context_length",
    "scores_tokens",
    "mtp_repeats_vocabulary",
)
_VOCABULARY = ("embed", "head")


class TensorDifference(Struct, frozen=True):
    name: str
    description: str
    max_difference: float | None = None
    relative: float = math.inf  # the difference's Euclidean length, over that of A's tensor
    squares: tuple[float, float] = (math.inf, 0.0)  # of those two lengths


class LayerDifference(Struct, frozen=True):
    name: str
    tensors: int
    changed: int
    relative: float  # over the changed ones together


class Diff(Struct, frozen=True):
    same: bool
    compared: int
    fields: dict[str, tuple[Any, Any]]
    tensors: list[TensorDifference]
    causes: list[str]
    notes: list[str]
    layers: list[LayerDifference] = []

    def __repr__(self) -> str:
        differences = f"{len(self.tensors)} tensors and {len(self.fields)} fields differ"
        return f"<Diff: same={self.same}, {self.compared} compared, {differences}>"


def diff_models(a: Model, b: Model, tick: Tick = no_tick, tolerance: float | None = None) -> Diff:
    """With a ``tolerance``, tensors whose relative change is within it count as the same."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise CkptflowError("The tolerance must be a number, 0 or more.")
    families = a.description.arch.category, b.description.arch.category
    if families[0] != families[1]:
        why = [
            f"{m.description.path}: {m.description.unsupported_reason}."
            for m in (a, b)
            if m.description.unsupported_reason
        ]
        return Diff(False, 0, {"family": families}, [], [], why)
    fields, notes = _compare_facts(a, b)
    for side, model in (("A", a), ("B", b)):
        if assumptions := model.description.assumptions:
            notes.append(f"For {side}, assumed {', '.join(assumptions)}.")
    first, second = dict(canonical(a)), dict(canonical(b))
    if common := _common_vocabulary(a, b):
        notes.append(f"The padding is unknown, so vocabularies were compared over {common} rows.")
        for tensors in (first, second):
            tensors |= {n: narrow(tensors[n], 0, 0, common) for n in _VOCABULARY if n in tensors}
    shared = [name for name in first if name in second]
    notes += _line_up_offsets(first, second)
    copies = [(side, replica) for side, m in (("A", a), ("B", b)) for replica in m.replicas]
    digests = digest_all((side[name] for name in shared for side in (first, second)), tick)
    unequal = [name for name in shared if digests[first[name]] != digests[second[name]]]
    differences = on_threads(lambda n: _describe(n, first[n], second[n], tick), unequal)
    differences += [TensorDifference(name, "only in A") for name in first if name not in second]
    differences += [TensorDifference(name, "only in B") for name in second if name not in first]
    with Reader() as reader:
        for side, replica in copies:
            elements, largest, _ = distance(reader, replica.original, replica.copy)
            if elements and replica.must_equal:
                raise CkptflowError(replica.must_equal)
            drift = f"{replica.where} differs from rank 0's by {largest:.3g}"
            if largest > REPLICA_TOLERANCE:  # that rank computes something else
                differences.append(TensorDifference(replica.name, f"in {side}, {drift}", largest))
            elif elements:
                notes.append(f"In {side}, {drift}.")
    found = causes.diagnose(first, second, unequal, digests, a.description.arch)
    beyond = [each for each in differences if tolerance is None or not each.relative <= tolerance]
    layers = _by_layer(list(first | second), differences)
    return Diff(not fields and not beyond, len(shared), fields, differences, found, notes, layers)


def _relative(moved: float, size: float) -> float:
    if not moved:
        return 0.0
    return math.sqrt(moved / size) if 0 < size < math.inf else math.inf


def _layer_of(name: str) -> str:
    """The name up to its first number."""
    match = re.match(r"(.*?\.\d+)\.", name)
    return match[1] if match else "outside the layers"


def _by_layer(names: list[str], differences: list[TensorDifference]) -> list[LayerDifference]:
    squares: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for each in differences:
        squares[_layer_of(each.name)].append(each.squares)
    return [
        LayerDifference(layer, count, len(own), _relative(*map(sum, zip(*own, strict=True))))
        for layer, count in Counter(map(_layer_of, names)).items()
        if (own := squares[layer])
    ]


def _line_up_offsets(first: dict[str, Tensor], second: dict[str, Tensor]) -> list[str]:
    """A norm that a layout shifts is the same if either side would be written from the other."""
    equal = []
    with Reader() as reader:
        for name in [name for name in first if name in second]:
            one, other = first[name], second[name]
            if Shifted not in (type(one), type(other)) or one.shape != other.shape:
                continue
            first[name], second[name] = offsets.as_stored(one, other)
            for pair in ((one, other), (other, one)):
                if one.dtype == other.dtype and not distance(reader, *offsets.as_stored(*pair))[0]:
                    first[name] = second[name]
                    equal.append(pair)
                    break
    if not (cost := offsets.cost_of(equal)) or not cost.lost:
        return []
    return [f"One side has {offsets.in_words(cost)}; that is no difference."]


def _common_vocabulary(a: Model, b: Model) -> int | None:
    """The rows to compare, where the rest may be padding. A stated vocabulary is never cut."""
    if "vocab_size" not in a.description.missing_settings + b.description.missing_settings:
        return None
    shorter = min(m.tensors["embed"].shape[0] for m in (a, b))
    for model in (a, b):
        matrices = [model.tensors[name] for name in _VOCABULARY if name in model.tensors]
        if matrices[0].shape[0] > shorter and not (
            "vocab_size" in model.description.missing_settings
            and is_padding(matrices, shorter, model.description.padding_multiples)
        ):
            return None
    return shorter


def _leaves_out(description: Description, setting: str) -> bool:
    """Files that have no RoPE base say nothing of its scaling either."""
    return setting in description.missing_settings or (
        setting in ("rope_type", *SCALING_SETTINGS) and "rope_theta" in description.missing_settings
    )


def _compare_facts(a: Model, b: Model) -> tuple[dict[str, tuple[Any, Any]], list[str]]:
    first, second = a.description.arch.settings, b.description.arch.settings
    fields, notes = {}, []
    for name, value in first.items():
        sides = (("A", a.description), ("B", b.description))
        missing_settings = [side for side, description in sides if _leaves_out(description, name)]
        guessed = [side for side, description in sides if name in description.assumed]
        if name in a.description.missing_settings + b.description.missing_settings or (
            (missing_settings or guessed) and value != second[name]
        ):
            notes.append(f"{name} is not stated by {' or '.join(missing_settings or guessed)}.")
        elif value != second[name] and name not in _NO_DIFFERENCE:
            fields[name] = value, second[name]
        elif value != second[name] and name != "shared":
            notes.append(f"{name} is {value} in A and {second[name]} in B; that is no difference.")
    return fields, notes


def _describe(name: str, first: Tensor, second: Tensor, tick: Tick) -> TensorDifference:
    if first.shape != second.shape:
        return TensorDifference(name, f"shape {list(first.shape)} against {list(second.shape)}")
    with Reader() as reader:
        elements, largest, moved = distance(reader, first, second, lambda _: tick(0))
        squares = moved, sum_of_squares(reader, first, tick)
    dtypes = f"{first.dtype} against {second.dtype}, " if first.dtype != second.dtype else ""
    description = f"{dtypes}{elements:,} of {first.size:,} values differ, by up to {largest:.3g}"
    return TensorDifference(name, description, largest, _relative(*squares), squares)
