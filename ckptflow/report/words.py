"""Formats results as labelled lines of text, which the terminal and the UI then lay out."""

import math
import re
from collections.abc import Callable
from typing import Any

from ckptflow.base.errors import join_first_few
from ckptflow.base.units import count, show_size
from ckptflow.checks import offsets
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Computations, Description, Options
from ckptflow.output.manifest import Manifest
from ckptflow.output.plan import Plan
from ckptflow.storage import Place, budget, short_path

Lines = list[tuple[str, str]]
_BASE_BYTES, _BOTO3_BYTES, _BYTES_PER_WORKER, _BYTES_PER_WRITE = 160 << 20, 48 << 20, 32 << 20, 640
RANDOM_WEIGHTS = "The weights are random: this is a sample, not a trained model."


def layout_text(layout: str, options: Options) -> str:
    """Return the layout's name with its parallel sizes, such as "megatron, TP 4, te norms"."""
    sizes = {"TP": options.tp, "PP": options.pp, "VPP": options.vpp, "EP": options.ep}
    parts = [f"{name} {size}" for name, size in sizes.items() if size > 1]
    if options.etp:
        parts.append(f"ETP {options.etp}")
    if options.quantize:
        parts.append("quantised as its base" if options.quantize == "base" else options.quantize)
    if options.norms and layout != "megatron_dist":
        parts.append(f"{options.norms} norms")
    return ", ".join([f"{layout} for {options.stack}" if options.stack else layout, *parts])


def verdict(manifest: Manifest) -> str:
    """Return the sentence that says what was verified, and what that does not cover."""
    result, dtype = manifest.verification, manifest.settings.dtype
    assuming = f", assuming {', '.join(manifest.assumptions)}" if manifest.assumptions else ""
    caveats = assuming + "".join(f"; {text}" for text in _verdict_caveats(manifest))
    if result.level == "none":
        return f"not verified (checksums only){_describe_unverified(manifest)}{caveats}"
    cast_text = "" if dtype == "keep" else f" cast to {dtype}"
    if result.kept_float32:
        cast_text += f" ({result.kept_float32:,} stay float32)"
    identical, offsets_text = result.tensors, ""
    if result.offsets:
        # Tensors that the layout stores with a constant added are not bit-identical.
        identical -= result.offsets.tensors
        offsets_text = f", and {offsets.describe(result.offsets)}"
    computed = manifest.computed
    reference = _describe_reference(computed) + cast_text
    if loss := result.quantisation:
        return (
            f"verified: {count(loss.tensors, 'tensor')} equal to {reference} quantised to "
            f"{manifest.quantisation_rule}, with a relative error of {loss.relative_error:.2%} (at "
            f"worst {loss.worst_error:.2%}, in {loss.worst_tensor}), and "
            f"{identical - loss.tensors:,} that stay in floats{offsets_text}{caveats}"
        )
    relation = "equal" if computed.averaged or computed.transformed is not None else "bit-identical"
    return (
        f"verified: {count(identical, 'tensor')} {relation} to {reference}{offsets_text}{caveats}"
    )


def _describe_unverified(manifest: Manifest) -> str:
    """Name the steps that made an unverified output differ from its source."""
    computed = manifest.computed
    is_changed = computed.averaged or computed.transformed is not None
    text = f"; {_describe_reference(computed)}" if is_changed else ""
    return (
        f"{text}; quantised to {manifest.quantisation_rule}" if manifest.quantisation_rule else text
    )


def _verdict_caveats(manifest: Manifest) -> list[str]:
    caveats = [f"source.override.{name}={value}" for name, value in manifest.overrides.items()]
    if manifest.non_finite:
        caveats.append(f"NaN or infinite values in {join_first_few(manifest.non_finite, 2)}")
    if manifest.completeness_unchecked and not manifest.verification.loaded_as:
        caveats.append(f"completeness not checked ({manifest.completeness_unchecked})")
    if manifest.not_read:
        caveats.append(f"not read: {join_first_few(manifest.not_read)}")
    return caveats


def _describe_reference(computed: Computations) -> str:
    """Describe what the output was compared with: the source, after each step that ran."""
    text = f"the source's {computed.state_dict}" if computed.state_dict else "the source"
    if computed.base:
        text = f"the adapter merged into {computed.base} ({computed.merged:,} changed)"
    if computed.decoded:
        dtypes = f"from {computed.quantisation} to {computed.decoded_to}"
        text += f" with {computed.decoded:,} decoded {dtypes}"
    if computed.from_base:
        text += f" with {' and '.join(computed.from_base)} from {computed.from_base_path}"
    if computed.averaged:
        each = "" if text == "the source" else f" (of each, {text})"
        text = f"the mean of {count(len(computed.averaged), 'checkpoint')}{each}"
    if computed.transformed is not None:
        text += f" after a transform that changed {count(computed.transformed, 'tensor')}"
    return text


def verification(manifest: Manifest) -> Lines:
    """Return the lines for the verdict, the load and logits checks, and the fingerprints."""
    result = manifest.verification
    lines = [("Verdict", verdict(manifest))]
    if result.loaded_as:
        lines.append(("Load", f"{result.loaded_as} finds every key and shape"))
    if result.logits:
        stage = " before quantising; after it," if result.quantisation else ";"
        figures = (
            f"same forward pass{stage} logits up to {result.logits.largest:.3g} differ by at most "
            f"{result.logits.max_difference:.2g}; same top token at "
            f"{result.logits.same_top_token:.0%} of positions"
        )
        if result.logits.components:  # earlier releases did not record them
            figures += f"; components run: {', '.join(result.logits.components)}"
        if result.logits.not_run:
            figures += f"; not run: {', '.join(result.logits.not_run)}"
        lines.append(("Logits", figures))
    before, after = result.source_fingerprint, result.output_fingerprint
    if before:
        lines.append(("Fingerprint", before if before == after else f"{before} -> {after}"))
    return lines


def remarks(
    notes: list[str], warnings: list[str], left_out: list[str], random_weights: bool
) -> Lines:
    """Return the lines for the tensors that were left out, the notes and the warnings."""
    # The text encoder's tensors are collapsed into one entry.
    names = (re.sub(r"^text\..*", "text.* (the text encoder)", name) for name in left_out)
    lines = name_list("Left out", list(dict.fromkeys(names)))
    lines += [("Note", note) for note in notes]
    lines += [("Warning", text) for text in warnings]
    if random_weights:
        lines.append(("Warning", RANDOM_WEIGHTS))
    return lines


def name_list(label: str, names: list[str]) -> Lines:
    """Return one line with the first few names, or no line if there are none."""
    return [(label, join_first_few(names, 12))] if names else []


def _config_lines(changes: list[str]) -> Lines:
    return [("Config", "; ".join(changes))] if changes else []


def output_text(manifest: Manifest) -> str:
    """Return the output's layout and size, such as "megatron, TP 4, te norms; 26.0 GB"."""
    layout = layout_text(manifest.settings.layout, Options(**manifest.settings.options))
    size = sum(file.stamp.size for file in manifest.files.values())
    return f"{layout}; {show_size(size)}"


def _launch_lines(layout: str, flags: list[str]) -> Lines:
    return [(LAYOUTS[layout].launch_label, " ".join(flags))] if flags else []


def _iteration_suffix(iteration: int | None) -> str:
    return "" if iteration is None else f", iteration {iteration}"


def summary(
    folder: Place,
    manifest: Manifest,
    up_to_date: bool,
    format_path: Callable[[Any], str] = short_path,
) -> Lines:
    """Return the lines that summarise a finished conversion."""
    source = manifest.source
    source_path = source.hub or format_path(source.path)
    state = ": up to date" if up_to_date else ""
    return [
        ("Model", manifest.model_summary or manifest.model),
        ("Source", f"{source_path} ({source.layout}{_iteration_suffix(source.iteration)})"),
        *name_list("Mean of", list(map(format_path, manifest.computed.averaged))),
        ("Output", f"{format_path(folder)} ({output_text(manifest)}){state}"),
        *verification(manifest),
        *_config_lines(manifest.config_changes),
        *name_list("Not copied", manifest.not_copied),
        *remarks(manifest.notes, manifest.warnings, manifest.left_out, manifest.random_weights),
        *_launch_lines(manifest.settings.layout, manifest.launch_flags),
    ]


def source_text(description: Description, format_path: Callable[[Any], str] = short_path) -> str:
    """Return a checkpoint's path with its layout and iteration."""
    layout = layout_text(description.layout, description.options)
    return f"{format_path(description.path)} ({layout}{_iteration_suffix(description.iteration)})"


def provenance(manifest: Manifest) -> Lines:
    """Return the lines that say what an output was made from, when, and with which verdict."""
    source, version = manifest.source, manifest.versions.get("ckptflow")
    source_path = source.hub or source.path
    return [
        ("Made from", f"{source_path} ({source.layout}{_iteration_suffix(source.iteration)})"),
        ("Written", f"{manifest.created}, by ckptflow {version}"),
        ("When written", verdict(manifest)),
    ]


def _describe_disk_use(needed: int, free: int | None) -> str:
    size = show_size(needed)
    if free is None:
        return f"{size} in the bucket, and twice that while it is published; no local disk"
    text = f"{size} needed, {show_size(free)} free"
    return text if free >= needed else f"{text}: not enough"


def estimate_memory(plan: Plan, folder: Place, workers: int) -> int:
    """Return a bound on the command's peak memory. docs/performance.md has what was measured."""
    is_remote = folder.is_remote or any(Place(path).is_remote for path in plan.source.files)
    of_buckets = _BOTO3_BYTES + budget.total_bytes() if is_remote else 0
    of_plan = plan.num_writes * _BYTES_PER_WRITE
    return _BASE_BYTES + workers * _BYTES_PER_WORKER + of_plan + of_buckets


def _describe_memory(plan: Plan, folder: Place, workers: int) -> str:
    mebibytes = math.ceil(estimate_memory(plan, folder, workers) / (32 << 20)) * 32
    return f"under {mebibytes:,} MiB with {count(workers, 'worker')}"


def dry_run(plan: Plan, folder: Place, free: int | None, flags: list[str], workers: int) -> Lines:
    """Return the lines that describe a plan.

    ``free`` is the free disk space in bytes, or None in a bucket. ``flags`` are the command-line
    flags with which a trainer loads the output.
    """
    description = plan.output
    layout = layout_text(description.layout, description.options)
    tensors, slabs = count(len(description.arch.shapes()), "tensor"), count(len(plan.slabs), "slab")
    files = [("File", f"{show_size(size):>9}  {name}") for name, size in plan.sizes.items()]
    if len(files) > 40:
        files[30:] = [("File", f"... and {len(files) - 30} more")]
    return [
        ("Model", description.arch.summary()),
        ("Source", source_text(plan.source)),
        *name_list("Mean of", list(map(short_path, description.computed.averaged))),
        ("Output", f"{short_path(folder)} ({layout})"),
        ("Plan", f"{tensors} in {slabs}, dtype {plan.dtype}"),
        *files,
        ("Disk", _describe_disk_use(plan.nbytes, free)),
        ("Memory", _describe_memory(plan, folder, workers)),
        *name_list("Assuming", description.assumptions),
        *name_list("Not read", description.not_read),
        *_config_lines(plan.config_changes),
        *name_list("Not copied", description.attachments.not_copied),
        *remarks(
            description.notes,
            description.warnings,
            plan.left_out,
            description.attachments.random_weights,
        ),
        *_launch_lines(description.layout, flags),
    ]
