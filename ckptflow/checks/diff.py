"""Compares two checkpoints, in any two layouts, to see whether they are the same model."""

import math
import re
from collections import Counter, defaultdict
from typing import Any

from msgspec import Struct

from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Tick, no_tick
from ckptflow.base.threads import map_on_threads
from ckptflow.checks import causes, divergence, offsets
from ckptflow.checks.distance import distance, sum_of_squares
from ckptflow.checks.fingerprint import canonical, digest_all
from ckptflow.families.vision_family import VISION
from ckptflow.layouts.checkpoint import Description, Model
from ckptflow.model.rope import SCALING_SETTINGS
from ckptflow.output.manifest import NonFinite
from ckptflow.source.settings import REPLICA_TOLERANCE
from ckptflow.tensors.non_finite import Counts
from ckptflow.tensors.operations import narrow
from ckptflow.tensors.recipes import Shifted, Tensor
from ckptflow.tensors.stream import Reader
from ckptflow.tokenizers.vocabulary import is_padding

# These settings say how a model is labelled or stored, and do not change what it computes.
_COSMETIC_SETTINGS = (
    "model_type",
    "shared",
    "tied_embeddings",
    "context_length",
    "scores_tokens",
    "mtp_repeats_vocabulary",
)
_VOCABULARY_TENSORS = ("embed", "head")


class TensorDifference(Struct, frozen=True):
    name: str
    description: str
    max_difference: float | None = None
    relative: float = math.inf  # the L2 norm of the difference, divided by that of A's tensor
    squares: tuple[float, float] = (math.inf, 0.0)  # the squares of those two norms


class LayerDifference(Struct, frozen=True):
    name: str
    tensors: int
    changed: int
    relative: float  # over the layer's changed tensors together


class ComponentDifference(Struct, frozen=True):
    name: str
    tensors: int
    changed: int
    only_in: str = ""  # "A" or "B"


class Diff(Struct, frozen=True):
    same: bool
    compared: int
    fields: dict[str, tuple[Any, Any]]
    tensors: list[TensorDifference]
    causes: list[str]
    notes: list[str]
    layers: list[LayerDifference] = []
    components: list[ComponentDifference] = []  # all of them, changed or not
    non_finite: dict[str, NonFinite] = {}  # of "A" and of "B"

    def __repr__(self) -> str:
        differences = f"{len(self.tensors)} tensors and {len(self.fields)} fields differ"
        return f"<Diff: same={self.same}, {self.compared} compared, {differences}>"


def diff_models(a: Model, b: Model, tick: Tick = no_tick, tolerance: float | None = None) -> Diff:
    """Compare the settings and the tensors of two models.

    With a ``tolerance``, tensors whose relative change is within it count as the same.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise CkptflowError("The tolerance must be a number, 0 or more.")
    family_a, family_b = a.description.arch.category, b.description.arch.category
    if family_a != family_b:
        reasons = [
            f"{model.description.path}: {model.description.unsupported_reason}."
            for model in (a, b)
            if model.description.unsupported_reason
        ]
        return Diff(False, 0, {"family": (family_a, family_b)}, [], [], reasons)
    fields, notes = _compare_settings(a, b)
    for side, model in (("A", a), ("B", b)):
        if (computed := model.description.computed).decoded:
            notes.append(
                f"{side} was decoded from {computed.quantisation} to {computed.decoded_to}."
            )
        if assumptions := model.description.assumptions:
            notes.append(f"For {side}, assumed {', '.join(assumptions)}.")

    tensors_a, tensors_b = dict(canonical(a)), dict(canonical(b))
    if rows := _common_vocabulary_size(a, b):
        notes.append(f"The padding is unknown, so vocabularies were compared over {rows} rows.")
        for tensors in (tensors_a, tensors_b):
            for name in _VOCABULARY_TENSORS:
                if name in tensors:
                    tensors[name] = narrow(tensors[name], 0, 0, rows)
    in_both = [name for name in tensors_a if name in tensors_b]
    notes += _align_shifted_norms(tensors_a, tensors_b)
    counts: dict[Tensor, Counts] = {}
    digests = digest_all(
        (tensors[name] for name in in_both for tensors in (tensors_a, tensors_b)), tick, counts
    )
    sides = {"A": tensors_a, "B": tensors_b}
    non_finite = {side: divergence.by_name(tensors, counts) for side, tensors in sides.items()}
    unequal = [name for name in in_both if digests[tensors_a[name]] != digests[tensors_b[name]]]
    differences = map_on_threads(
        lambda name: _compare_tensors(name, tensors_a[name], tensors_b[name], tick), unequal
    )
    differences += [
        TensorDifference(name, "only in A") for name in tensors_a if name not in tensors_b
    ]
    differences += [
        TensorDifference(name, "only in B") for name in tensors_b if name not in tensors_a
    ]
    replica_differences, replica_notes = _compare_replicas(a, b)
    differences += replica_differences
    notes += replica_notes

    likely_causes = causes.diagnose(tensors_a, tensors_b, unequal, digests, a.description.arch)
    within_tolerance = all(
        tolerance is not None and difference.relative <= tolerance for difference in differences
    )
    layers = _group_by_layer(list(tensors_a | tensors_b), differences)
    same = within_tolerance and not fields
    components = _compare_components(a, b, differences)
    return Diff(
        same,
        len(in_both),
        fields,
        differences,
        likely_causes,
        notes,
        layers,
        components,
        non_finite,
    )


def _compare_components(
    a: Model, b: Model, differences: list[TensorDifference]
) -> list[ComponentDifference]:
    """Count the tensors that differ in each component that either model has."""
    in_a, in_b = a.tensor_names_by_component(), b.tensor_names_by_component()
    changed = {difference.name for difference in differences}
    components = []
    for component in in_a | in_b:
        names = {*in_a.get(component, ()), *in_b.get(component, ())}
        only_in = "A" if component not in in_b else "B" if component not in in_a else ""
        components.append(ComponentDifference(component, len(names), len(names & changed), only_in))
    return components


def _compare_replicas(a: Model, b: Model) -> tuple[list[TensorDifference], list[str]]:
    """Return a difference for each replica far from rank 0's, and a note for each small drift."""
    differences, notes = [], []
    replicas = [("A", each) for each in a.replicas] + [("B", each) for each in b.replicas]
    with Reader() as reader:
        for side, replica in replicas:
            differing_elements, largest, _ = distance(reader, replica.original, replica.copy)
            if differing_elements and replica.must_equal:
                # ``must_equal`` is the error message for a replica that may not drift at all.
                raise CkptflowError(replica.must_equal)
            drift = f"{replica.where} differs from rank 0's by {largest:.3g}"
            if largest > REPLICA_TOLERANCE:  # that rank computes something else
                differences.append(TensorDifference(replica.name, f"in {side}, {drift}", largest))
            elif differing_elements:
                notes.append(f"In {side}, {drift}.")
    return differences, notes


def _relative_change(squared_error: float, squared_norm: float) -> float:
    if not squared_error:
        return 0.0
    return math.sqrt(squared_error / squared_norm) if 0 < squared_norm < math.inf else math.inf


def _layer_name(name: str) -> str:
    """Return a tensor's name up to its first number, such as "layers.3"."""
    match = re.match(r"(.*?\.\d+)\.", name)
    return match[1] if match else "outside the layers"


def _group_by_layer(names: list[str], differences: list[TensorDifference]) -> list[LayerDifference]:
    """Sum up the differences for each layer that has any. ``names`` lists all the tensors."""
    squares: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for each in differences:
        squares[_layer_name(each.name)].append(each.squares)
    layers = []
    for layer, count in Counter(map(_layer_name, names)).items():
        if changed := squares[layer]:
            squared_errors, squared_norms = zip(*changed, strict=True)
            relative = _relative_change(sum(squared_errors), sum(squared_norms))
            layers.append(LayerDifference(layer, count, len(changed), relative))
    return layers


def _align_shifted_norms(first: dict[str, Tensor], second: dict[str, Tensor]) -> list[str]:
    """Make norms that one layout stores minus 1 comparable, in place, and return notes on them.

    The shift can round, so two norms count as equal if converting either one gives the other.
    """
    equal_pairs = []
    with Reader() as reader:
        for name in [name for name in first if name in second]:
            one, other = first[name], second[name]
            if Shifted not in (type(one), type(other)) or one.shape != other.shape:
                continue
            first[name], second[name] = offsets.as_stored(one, other)
            if one.dtype != other.dtype:
                continue
            for pair in ((one, other), (other, one)):
                if not distance(reader, *offsets.as_stored(*pair)).elements:
                    first[name] = second[name]  # so that the caller finds them equal
                    equal_pairs.append(pair)
                    break
    rounding = offsets.measure_rounding(equal_pairs)
    if not rounding or not rounding.lost:
        return []
    return [f"One side has {offsets.describe(rounding)}; that is no difference."]


def _common_vocabulary_size(a: Model, b: Model) -> int | None:
    """Return how many vocabulary rows to compare if the rest may be padding, or else None.

    A vocabulary whose size is known is never cut.
    """
    if "vocab_size" not in a.description.missing_settings + b.description.missing_settings:
        return None
    shorter = min(model.tensors["embed"].shape[0] for model in (a, b))
    for model in (a, b):
        matrices = [model.tensors[name] for name in _VOCABULARY_TENSORS if name in model.tensors]
        if matrices[0].shape[0] <= shorter:
            continue
        if "vocab_size" not in model.description.missing_settings:
            return None
        if not is_padding(matrices, shorter, model.description.padding_multiples):
            return None
    return shorter


def _lacks_setting(description: Description, setting: str) -> bool:
    if setting in description.missing_settings:
        return True
    # Files that do not record the RoPE base say nothing of its scaling either.
    is_rope_scaling = setting in ("rope_type", *SCALING_SETTINGS)
    return is_rope_scaling and "rope_theta" in description.missing_settings


def _compare_settings(a: Model, b: Model) -> tuple[dict[str, tuple[Any, Any]], list[str]]:
    """Return the settings that differ, and notes on those that are unknown or only cosmetic."""
    arch_a, arch_b = a.description.arch, b.description.arch
    if (VISION in arch_a.components) != (VISION in arch_b.components):  # its tensors show that
        arch_a, arch_b = arch_a.without(VISION), arch_b.without(VISION)
    # One model may have a block or a vision encoder, and so settings, that the other lacks.
    absent = dict.fromkeys(arch_a.settings | arch_b.settings)
    settings_a, settings_b = absent | arch_a.settings, absent | arch_b.settings
    sides = (("A", a.description), ("B", b.description))
    unknown = a.description.missing_settings + b.description.missing_settings
    fields, notes = {}, []
    for name, value in settings_a.items():
        lacking = [side for side, description in sides if _lacks_setting(description, name)]
        assuming = [side for side, description in sides if name in description.assumed]
        if name not in unknown and value == settings_b[name]:
            continue
        if lacking or assuming:
            notes.append(f"{name} is not recorded by {' or '.join(lacking or assuming)}.")
        elif name not in _COSMETIC_SETTINGS:
            fields[name] = value, settings_b[name]
        elif name != "shared":  # an unsupported model's table of tied weights gets no note
            notes.append(
                f"{name} is {value} in A and {settings_b[name]} in B; that is no difference."
            )
    return fields, notes


def _compare_tensors(name: str, first: Tensor, second: Tensor, tick: Tick) -> TensorDifference:
    if first.shape != second.shape:
        return TensorDifference(name, f"shape {list(first.shape)} against {list(second.shape)}")
    with Reader() as reader:
        elements, largest, squared_error = distance(reader, first, second, lambda _: tick(0))
        squares = squared_error, sum_of_squares(reader, first, tick)
    dtypes = f"{first.dtype} against {second.dtype}, " if first.dtype != second.dtype else ""
    description = f"{dtypes}{elements:,} of {first.size:,} values differ, by up to {largest:.3g}"
    return TensorDifference(name, description, largest, _relative_change(*squares), squares)
