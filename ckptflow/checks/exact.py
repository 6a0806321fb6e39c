"""``verify=exact``: checks that the output, read afresh, is complete and equals the source."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct
from safetensors import SafetensorError, safe_open

from ckptflow.base.encoding import as_json_dict
from ckptflow.base.errors import (
    AccessError,
    CkptflowError,
    MissingPluginError,
    TransientError,
    VerificationError,
    bullets,
)
from ckptflow.checks import offsets, quantised
from ckptflow.checks.fingerprint import canonical, combine
from ckptflow.checks.quantised import Loss, LossyTensor
from ckptflow.compat import revisions
from ckptflow.families import Decoder
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.checkpoint import Checkpoint, Description, Model, in_rank
from ckptflow.layouts.hf import decoder_config, multimodal_config
from ckptflow.model.architecture import Architecture
from ckptflow.output.manifest import Verification
from ckptflow.quantization.quantize import quantize
from ckptflow.source.describe import describe_written_output
from ckptflow.source.locate import locate_weights
from ckptflow.source.rename import permute_heads, rename
from ckptflow.source.settings import Source
from ckptflow.storage import Place
from ckptflow.tensors.digest import Digests
from ckptflow.tensors.padding import padding_rows
from ckptflow.tensors.recipes import Tensor, Zeros, interned


class Expectation(Struct, frozen=True, gc=False):
    """Two recipes that must give the same bytes."""

    expected: Tensor
    found: Tensor
    complaint: str
    rank: str = ""


def compared_in(expectations: list[Expectation]) -> Iterator[Tensor]:
    """Yield the expected and the found tensor of each expectation."""
    return (
        tensor
        for expectation in expectations
        for tensor in (expectation.expected, expectation.found)
    )


def list_unmet(expectations: list[Expectation], digests: Digests) -> list[str]:
    """Return the complaint of each expectation whose two tensors have different digests."""
    failed = (
        expectation
        for expectation in expectations
        if digests[expectation.expected] != digests[expectation.found]
    )
    return list(
        dict.fromkeys(in_rank(expectation.rank, expectation.complaint) for expectation in failed)
    )


class Comparison(NamedTuple):
    source: dict[str, Tensor]
    output: dict[str, Tensor]
    expectations: list[Expectation]
    offset: list[tuple[Tensor, Tensor]]  # the logical tensors that only one side stores shifted
    kept_float32: int  # the number of tensors that are exempt from the cast
    lossy: list[LossyTensor]

    def tensors(self) -> Iterator[Tensor]:
        """Yield every tensor whose digest ``conclude`` needs, and that decoding does not give."""
        lossy_names = {tensor.name for tensor in self.lossy}
        logical = itertools.chain(self.source.items(), self.output.items())
        others = (tensor for name, tensor in logical if name not in lossy_names)
        return itertools.chain(compared_in(self.expectations), others)

    def conclude(self, digests: Digests, losses: list[Loss]) -> Verification:
        """Return the verdict, or raise an error that lists the tensors that differ.

        ``losses`` has the result of decoding each of the ``lossy`` tensors.
        """
        _fail_if_any(list_unmet(self.expectations, digests))
        if self.lossy:
            digests = digests | quantised.list_digests(self.lossy, losses)
        fingerprints = combine(self.source, digests), combine(self.output, digests)
        return Verification(
            "exact",
            "verified",
            len(self.output),
            *fingerprints,
            offsets=offsets.measure_rounding(self.offset),
            kept_float32=self.kept_float32,
            quantisation=quantised.summarise(self.lossy, losses),
        )


def read_output(folder: Place, decoded_to: str = "bfloat16") -> tuple[Checkpoint, Model]:
    """Read an output's headers, and return its stored tensors and its logical model.

    The layout and the architecture come from the output's own files, not from the plan.
    """
    whole_sidecar = revisions.needs_whole_sidecar(folder)
    try:
        located = locate_weights(Source(path=str(folder)))
        checkpoint = describe_written_output(located, whole_sidecar, decoded_to)
        for name in checkpoint.description.files:
            if name.endswith(".safetensors") and folder.is_local:
                with safe_open(name, "numpy"):  # the format's own parser accepts the header
                    pass
        return checkpoint, rename(checkpoint)
    except (MissingPluginError, TransientError, AccessError):  # none is the output's fault
        raise
    except (CkptflowError, SafetensorError) as error:
        raise VerificationError(f"Verification failed. {error}") from None


def replica_expectations(model: Model, folder: Place) -> list[Expectation]:
    """Return the checks that need no source: replicas are equal, and padding rows are right."""
    expectations = [
        Expectation(
            each.original, each.copy, interned(f"{each.key} differs from its replica"), each.rank
        )
        for each in model.replicas
    ]
    padded_with_zeros = revisions.is_padded_with_zeros(folder)
    expected: Tensor
    for name, rows in model.padding.items():
        if padded_with_zeros:
            expected, what = Zeros(rows.dtype, rows.shape), "zero"
        else:
            expected, what = padding_rows(model.tensors[name], rows.shape[0]), "the mean row"
        expectations.append(Expectation(expected, rows, f"the padding of {name} is not {what}"))
    return expectations


def reopen(folder: str, source: Model, planned: Description, dtype: str) -> Comparison:
    """Read the output's headers, check its settings, and list the tensors that must be equal."""
    # ``planned`` describes what the output should be, and ``dtype`` is target.dtype.
    _, output = read_output(Place(folder))
    wanted, found = planned.arch.settings, output.description.arch.settings
    source_tensors, output_tensors = canonical(source), canonical(output)
    problems = [
        f"{name} is {found.get(name)!r}; expected {value!r}"
        for name, value in wanted.items()
        if found.get(name) != value
    ]
    problems += [
        f"it does not record {name}"
        for name in output.description.missing_settings
        if name not in planned.missing_settings
    ]
    if planned.options.stack:
        problems += _check_stack_config(Place(folder), planned.arch)
    if output.description.layout != planned.layout:
        problems.append(f"it reads as {output.description.layout}; expected {planned.layout}")
    problems += [
        f"{name} is {'missing' if name in source_tensors else 'not in the source'}"
        for name in sorted(output_tensors.keys() ^ planned.arch.shapes().keys())
    ]
    _fail_if_any(problems)
    expectations, lossy = _compare_quantised(Place(folder), source, output, planned, dtype)
    shifted_pairs, kept_float32, lossy_names = [], 0, {tensor.name for tensor in lossy}
    for name, tensor in output_tensors.items():
        if name in lossy_names:
            continue
        expected = planned.arch.cast(name, source_tensors[name], dtype)
        complaint = f"{name} differs from the source"
        expectations.append(Expectation(*offsets.as_stored(expected, tensor), complaint))
        if offsets.is_shifted_on_one_side(expected, tensor):
            shifted_pairs.append((expected, tensor))
        if expected.dtype == "float32" and dtype not in ("keep", "float32"):
            kept_float32 += 1
    return Comparison(
        source_tensors,
        output_tensors,
        expectations + replica_expectations(output, Place(folder)),
        shifted_pairs,
        kept_float32,
        lossy,
    )


def _compare_quantised(
    folder: Place, source: Model, output: Model, planned: Description, dtype: str
) -> tuple[list[Expectation], list[LossyTensor]]:
    """Return the checks of the quantised weights' bytes, and the logical tensors that they hold."""
    if not planned.options.quantize:
        return [], []
    arch, layout = planned.arch, LAYOUTS[planned.layout]
    ordered = permute_heads(source, layout.rotary_order(arch)).tensors
    weights = quantize(
        planned, {name: arch.cast(name, ordered[name], dtype) for name in arch.shapes()}
    ).weights
    saved = layout.saved_tensors(list(map(Place, output.description.files)), folder, [])
    expectations = [
        Expectation(expected, found, f"{key} differs from the encoded source")
        for key, weight in weights.items()
        for expected, found in quantised.pair_with_stored_bytes(weight, saved)
    ]
    forms = {box.name: each.encoding.form for each in weights.values() for box in each.entry.boxes}
    forms |= {name: forms[original] for name, original in arch.ties().items() if original in forms}
    _, exact_output = read_output(folder, decoded_to="float32")
    sides = [canonical(model) for model in (source, output, exact_output)]
    return expectations, [
        LossyTensor(name, form, *(side[name] for side in sides)) for name, form in forms.items()
    ]


def _check_stack_config(folder: Place, arch: Architecture) -> list[str]:
    """Describe each setting that config.json gets wrong. A stack builds its model from that."""
    assert isinstance(arch, Decoder)
    config = hf.read_config(folder)
    text = multimodal_config.text_config(config)
    wrong = list(decoder_config.list_lost_settings(arch, text, arch.hf_model_type))
    if arch.vision_family:
        found = as_json_dict(multimodal_config.read_vision_settings(config, arch.vision_family))
        expected = as_json_dict(arch.settings) | {"vision_type": config.get("model_type")}
        wrong += [f"{name}={expected[name]}" for name in found if found[name] != expected[name]]
    return [f"{hf.CONFIG} does not give {setting}" for setting in wrong]


def _fail_if_any(problems: list[str]) -> None:
    if problems:
        raise VerificationError(
            f"Verification failed: the output is not the source.{bullets(problems)}"
        )
