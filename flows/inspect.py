"""Say what a checkpoint is, from its headers alone.

  python -m flows.inspect checkpoints/llama13b
  python -m flows.inspect codegeex_13b.pt --json model.num_heads=40

Exit status: 0, or 2 for trouble.
"""

from collections import Counter
from typing import Any

from msgspec.structs import replace

from ckptflow import conversion
from ckptflow.base.errors import suppress_bad_input
from ckptflow.base.units import count, show_size
from ckptflow.checks import divergence
from ckptflow.families import Decoder, Unsupported
from ckptflow.families.vision_family import VISION
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import MANIFEST, Description, Model, missing_settings_message
from ckptflow.layouts.megatron.stacks import STACK_LAYOUT
from ckptflow.output.manifest import Manifest, read_manifest
from ckptflow.output.outline import stacks_of, targets_of, valid_sizes, valid_tp_sizes
from ckptflow.report import words
from ckptflow.source import hub
from ckptflow.source.locate import Locator, SourceFiles
from ckptflow.source.quantised import Quantisation, find_quantisation
from ckptflow.source.settings import Source
from ckptflow.storage import Place, short_path
from flows.cli import command, terminal

_CHANGES = {"Added": "add", "Dropped": "drop", "Trimmed": "trim"}


def _read_source(source: Source, locator: Locator) -> Model:
    model = conversion.read(source, locator)
    path = source.hub or model.description.path
    return replace(model, description=replace(model.description, path=path))


def _format_dtypes(dtypes: dict[str, int]) -> str:
    return ", ".join(f"{count(number, 'tensor')} of {dtype}" for dtype, number in dtypes.items())


def _format_quantisation(quantisation: Quantisation) -> words.Lines:
    settings = (f"{key}={value}" for key, value in quantisation.settings.items())
    return [
        ("Quantised", " ".join([quantisation.method, *settings])),
        ("Stored as", _format_dtypes(quantisation.stored_dtypes)),
    ]


def _report_undecodable(path: str, located: SourceFiles, quantisation: Quantisation) -> None:
    """Print what the headers say of weights that cannot be decoded, and so not be checked."""
    note = "source.dequantize cannot decode this, so it was not checked, and cannot be converted."
    size = sum(stamp.size for stamp in located.weights.values())
    terminal.answer(
        {
            "path": path,
            "layout": located.layout,
            "architecture": quantisation.architecture,
            "dtypes": quantisation.stored_dtypes,
            "tensors": sum(quantisation.stored_dtypes.values()),
            "parameters": quantisation.parameters,
            "bytes": size,
            "files": len(located.weights),
            "targets": [],
            "quantisation": quantisation,
            "notes": [note],
            "error": None,
        }
    )
    parameters = f"{quantisation.parameters:,} parameters; " if quantisation.parameters else ""
    settings = (f"{name}={value}" for name, value in quantisation.architecture.items())
    terminal.print_lines(
        [
            ("Checkpoint", f"{short_path(path)} ({located.layout})"),
            ("Architecture", " ".join(settings)),
            *_format_quantisation(quantisation),
            ("Size", f"{parameters}{show_size(size)} in {count(len(located.weights), 'file')}"),
            ("Note", note),
        ]
    )


def _count_components(model: Model) -> dict[str, dict[str, int]]:
    """Return the number of tensors and of parameters in each component. A tied pair counts once."""
    ties, counts = model.description.arch.ties(), {}
    for component, names in model.tensor_names_by_component().items():
        sizes = [model.tensors[name].size for name in names if name not in ties]
        counts[component] = {"tensors": len(sizes), "parameters": sum(sizes)}
    return counts


def _as_not_yet_done(remark: str) -> str:
    """Reword a remark on what a conversion did to the model, since inspect changes nothing."""
    verb, _, rest = remark.partition(" ")
    return f"A conversion would {_CHANGES[verb]} {rest}" if verb in _CHANGES else remark


def _build_report(model: Model) -> dict[str, Any]:
    """Return what ``--json`` prints about a model."""
    description, ties = model.description, model.description.arch.ties()
    untied = [tensor for name, tensor in model.tensors.items() if name not in ties]
    tp_sizes = {name: valid_tp_sizes(description, layout) for name, layout in LAYOUTS.items()}
    stacks = stacks_of(description)
    if VISION in description.arch.components:  # a stack may split the vision encoder too
        for stack in stacks:
            tp_sizes[stack] = valid_tp_sizes(description, LAYOUTS[STACK_LAYOUT], stack)
    return {
        "path": description.path,
        "layout": description.layout,
        "family": description.arch.category,
        "architecture": description.arch.settings | dict.fromkeys(description.missing_settings),
        "components": _count_components(model),
        "stack": description.options.stack,
        "unstated": description.missing_settings,
        "assumptions": description.assumptions,
        "parallel": {
            name: getattr(description.options, name) for name in ("tp", "pp", "vpp", "ep")
        },
        "expert_tp": description.options.expert_tp,
        "dtypes": dict(Counter(tensor.dtype for tensor in untied)),
        "tensors": len(untied),
        "parameters": sum(tensor.size for tensor in untied),
        "bytes": sum(stamp.size for stamp in description.files.values()),
        "files": len(description.files),
        "targets": targets_of(description),
        "stacks": stacks,
        "valid_tp": {name: sizes for name, sizes in tp_sizes.items() if sizes},
        "valid_pp": valid_sizes(description, "num_layers"),
        "valid_ep": valid_sizes(description, "num_experts"),
        "iteration": description.iteration,
        "random_weights": description.attachments.random_weights,
        "notes": list(map(_as_not_yet_done, description.notes)),
        "warnings": list(map(_as_not_yet_done, description.warnings)),
    }


def _find_manifest(description: Description) -> Manifest | None:
    """Return the manifest in a folder above the weights, if it lists the weights that were read."""
    weights = Place(next(iter(description.files)))
    for folder in weights.parents[:3]:
        with suppress_bad_input():
            if (folder / MANIFEST).is_file():
                manifest = read_manifest(folder)
                return manifest if str(weights.relative_to(folder)) in manifest.files else None
    return None


def _provenance(manifest: Manifest) -> dict[str, Any]:
    source = manifest.source
    return {
        "source": source.hub or source.path,
        "layout": source.layout,
        "iteration": source.iteration,
        "created": manifest.created,
        "version": manifest.versions.get("ckptflow"),
        "verdict": manifest.verification.verdict,
        "fingerprint": manifest.verification.output_fingerprint,
    }


def _format_report(
    report: dict[str, Any], description: Description, manifest: Manifest | None
) -> words.Lines:
    neutral = description.arch.neutral_settings()
    settings = [
        f"{name}={value}"
        for name, value in report["architecture"].items()
        if value and value != neutral.get(name) and name != "shared"
    ]
    dtypes = [("Dtypes", _format_dtypes(report["dtypes"]))]
    on_disk = f"{show_size(report['bytes'])} in {count(report['files'], 'file')}"
    components = [
        f"{name} ({counts['parameters']:,} parameters)"
        for name, counts in report["components"].items()
    ]
    lines = [
        ("Checkpoint", words.source_text(description)),
        ("Model", description.arch.summary()),
        ("Family", report["family"]),
        ("Architecture", " ".join(settings)),
        *words.name_list("Assuming", description.assumptions),
        *(_format_quantisation(report["quantisation"]) if report["quantisation"] else dtypes),
        ("Size", f"{report['parameters']:,} parameters; {on_disk}"),
        *words.name_list("Components", components),
        ("Targets", ", ".join(report["targets"])),
        *words.name_list("Stacks", report["stacks"]),
    ]
    for layout, sizes in report["valid_tp"].items():
        lines.append(("Valid TP", f"{layout}: {', '.join(map(str, sizes))}"))
    lines += words.name_list("Valid PP", list(map(str, report["valid_pp"])))
    lines += words.name_list("Valid EP", list(map(str, report["valid_ep"])))
    if manifest:
        lines += words.provenance(manifest)
    if "fingerprint" in report:
        lines.append(("Fingerprint", report["fingerprint"]))

    notes, warnings = list(report["notes"]), list(report["warnings"])
    if description.unsupported_reason:
        notes.insert(0, f"Unsupported architecture: {description.unsupported_reason}.")
        notes.insert(1, Unsupported.ADVICE)
    if report["quantisation"]:
        notes.append("To convert it, set source.dequantize=true.")
    if description.vision_problem:
        notes.append(f"Its vision encoder cannot be converted. {description.vision_problem}.")
    elif isinstance(description.arch, Decoder) and description.arch.vision_family:
        notes.append("Targets other than Hugging Face's and the stacks need source.skip=[vision].")
    if description.missing_settings:
        warnings.append(missing_settings_message("It", description.missing_settings, {}))
    return lines + words.remarks(notes, warnings, [], description.attachments.random_weights)


def inspect() -> int:
    parser = command.parser("inspect", __doc__, "path")
    parser.add_argument("--fingerprint", action="store_true", help="also hash all the weights")
    arguments = command.parse(parser)
    source = command.parse_source(arguments.path, arguments, "inspect")
    locator = Locator()
    # From the Hub, the weights are downloaded only if they are needed.
    source = hub.fetch(source if arguments.fingerprint else replace(source, stream=True), locator)
    located = locator.find_weights(source)
    quantisation = find_quantisation(located)
    if quantisation and not (quantisation.decodable or arguments.fingerprint or source.dequantize):
        _report_undecodable(source.hub or located.path, located, quantisation)
        return 0
    model = _read_source(replace(source, dequantize=True) if quantisation else source, locator)
    report = _build_report(model)
    report["quantisation"] = quantisation
    if arguments.fingerprint:
        with terminal.Progress("fingerprint", report["bytes"]) as tick:
            report["fingerprint"], found = divergence.fingerprint_and_scan(model, tick)
        report |= {"non_finite": found, "warnings": report["warnings"] + divergence.describe(found)}
    manifest = _find_manifest(model.description)
    provenance = _provenance(manifest) if manifest else None
    terminal.answer(report | {"provenance": provenance, "error": None})
    terminal.print_lines(_format_report(report, model.description, manifest))
    return 0


def main() -> None:
    command.run(inspect, trouble=2)


if __name__ == "__main__":
    main()
