"""Results in words, as labelled lines. The terminal and the UI only lay them out."""

import re
from collections.abc import Callable
from typing import Any

from ckptflow.base.errors import some
from ckptflow.base.units import count, show_size
from ckptflow.checks import offsets
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Computations, Description, Options
from ckptflow.output.manifest import Manifest
from ckptflow.output.plan import Plan
from ckptflow.storage import Place, short_path

Lines = list[tuple[str, str]]
RANDOM_WEIGHTS = "The weights are random: this is a sample, not a trained model."


def layout_text(layout: str, options: Options) -> str:
    sizes = {"TP": options.tp, "PP": options.pp, "VPP": options.vpp, "EP": options.ep}
    parts = [f"{name} {size}" for name, size in sizes.items() if size > 1]
    if options.etp:
        parts.append(f"ETP {options.etp}")
    if options.norms and layout != "megatron_dist":
        parts.append(f"{options.norms} norms")
    return ", ".join([layout, *parts])


def verdict(manifest: Manifest) -> str:
    result, dtype = manifest.verification, manifest.settings.dtype
    assuming = f", assuming {', '.join(manifest.assumptions)}" if manifest.assumptions else ""
    limits = assuming + "".join(f"; {text}" for text in _limits_of_verdict(manifest))
    if result.level == "none":
        return f"not verified (checksums only){limits}"
    cast = "" if dtype == "keep" else f" cast to {dtype}"
    if result.kept_float32:
        cast += f" ({result.kept_float32:,} stay float32)"
    shifted = f", and {offsets.in_words(result.offsets)}" if result.offsets else ""
    identical = count(result.tensors - (result.offsets.tensors if result.offsets else 0), "tensor")
    source = _what_was_read(manifest.computed)
    return f"verified: {identical} bit-identical to {source}{cast}{shifted}{limits}"


def _limits_of_verdict(manifest: Manifest) -> list[str]:
    limits = [f"source.override.{name}={value}" for name, value in manifest.overrides.items()]
    if manifest.completeness_unchecked and not manifest.verification.loaded_as:
        limits.append(f"completeness not checked ({manifest.completeness_unchecked})")
    if manifest.not_read:
        limits.append(f"not read: {some(manifest.not_read)}")
    return limits


def _what_was_read(done: Computations) -> str:
    text = "the source"
    if done.base:
        text = f"the adapter merged into {done.base} ({done.merged:,} changed)"
    if done.decoded:
        text += f" with {done.decoded:,} decoded from {done.quantisation} to {done.decoded_to}"
    return text


def verification(manifest: Manifest) -> Lines:
    result = manifest.verification
    lines = [("Verdict", verdict(manifest))]
    if result.loaded_as:
        lines.append(("Load", f"{result.loaded_as} finds every key and shape"))
    if result.logits:
        figures = (
            f"same forward pass; logits up to {result.logits.largest:.3g} differ by at most "
            f"{result.logits.max_difference:.1e}; same top token at "
            f"{result.logits.same_top_token:.0%} of positions"
        )
        lines.append(("Logits", figures))
    if before := result.source_fingerprint:
        after = result.output_fingerprint
        lines.append(("Fingerprint", before if before == after else f"{before} -> {after}"))
    return lines


def remarks(notes: list[str], warnings: list[str], left_out: list[str], random: bool) -> Lines:
    groups = dict.fromkeys(re.sub(r"^text\..*", "text.* (the text tower)", n) for n in left_out)
    lines = [("Left out", some(groups, 12))] if groups else []
    lines += [("Note", note) for note in notes]
    lines += [("Warning", text) for text in warnings]
    return [*lines, ("Warning", RANDOM_WEIGHTS)] if random else lines


def listed(label: str, names: list[str]) -> Lines:
    return [(label, some(names, 12))] if names else []


def _config_lines(changes: list[str]) -> Lines:
    return [("Config", "; ".join(changes))] if changes else []


def output_text(manifest: Manifest) -> str:
    layout = layout_text(manifest.settings.layout, Options(**manifest.settings.options))
    return f"{layout}; {show_size(sum(file.stamp.size for file in manifest.files.values()))}"


def _launch(layout: str, flags: list[str]) -> Lines:
    return [(LAYOUTS[layout].launch_label, " ".join(flags))] if flags else []


def _at(iteration: int | None) -> str:
    return "" if iteration is None else f", iteration {iteration}"


def summary(
    folder: Place, manifest: Manifest, up_to_date: bool, shown: Callable[[Any], str] = short_path
) -> Lines:
    """``shown`` gives the text of a path."""
    source, state = manifest.source, ": up to date" if up_to_date else ""
    return [
        ("Model", manifest.model),
        ("Source", f"{source.hub or shown(source.path)} ({source.layout}{_at(source.iteration)})"),
        ("Output", f"{shown(folder)} ({output_text(manifest)}){state}"),
        *verification(manifest),
        *_config_lines(manifest.config_changes),
        *listed("Left behind", manifest.not_copied),
        *remarks(manifest.notes, manifest.warnings, manifest.left_out, manifest.random_weights),
        *_launch(manifest.settings.layout, manifest.launch_flags),
    ]


def source_text(description: Description, shown: Callable[[Any], str] = short_path) -> str:
    layout = layout_text(description.layout, description.options)
    return f"{shown(description.path)} ({layout}{_at(description.iteration)})"


def provenance(manifest: Manifest) -> Lines:
    source, version = manifest.source, manifest.versions.get("ckptflow")
    return [
        ("Made from", f"{source.hub or source.path} ({source.layout}{_at(source.iteration)})"),
        ("Written", f"{manifest.created}, by ckptflow {version}"),
        ("When written", verdict(manifest)),
    ]


def dry_run(plan: Plan, folder: Place, free: int | None, flags: list[str]) -> Lines:
    description, tensors = plan.output, len(plan.output.arch.shapes())
    files = [("File", f"{show_size(size):>9}  {name}") for name, size in plan.sizes.items()]
    if len(files) > 40:
        files[30:] = [("File", f"... and {len(files) - 30} more")]
    room = "in the bucket, and twice that while it is published; no local disk"
    if free is not None:
        room = f"needed, {show_size(free)} free" + ("" if free >= plan.nbytes else ": not enough")
    return [
        ("Model", description.arch.summary()),
        ("Source", source_text(plan.source)),
        (
            "Output",
            f"{short_path(folder)} ({layout_text(description.layout, description.options)})",
        ),
        (
            "Plan",
            f"{count(tensors, 'tensor')} in {count(len(plan.slabs), 'slab')}, dtype {plan.dtype}",
        ),
        *files,
        ("Disk", f"{show_size(plan.nbytes)} {room}"),
        ("Memory", "under 512 MiB on two cores, whatever the model's size"),
        *listed("Assuming", description.assumptions),
        *listed("Not read", description.not_read),
        *_config_lines(plan.config_changes),
        *listed("Left behind", description.attachments.not_copied),
        *remarks(
            description.notes,
            description.warnings,
            plan.left_out,
            description.attachments.random_weights,
        ),
        *_launch(description.layout, flags),
    ]
