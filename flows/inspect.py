"""Say what a checkpoint is, from its headers alone.

  python -m flows.inspect checkpoints/llama13b
  python -m flows.inspect codegeex_13b.pt --json model.num_heads=40

Exit status: 0, or 2 for trouble.
"""

from collections import Counter
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ckptflow import conversion
from ckptflow.base.errors import CkptflowError
from ckptflow.base.units import count, show_size
from ckptflow.checks.fingerprint import fingerprint
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import MANIFEST, Description, Model, missing_settings_message
from ckptflow.output.manifest import Manifest, read_manifest
from ckptflow.output.outline import targets_of, valid_sizes, valid_tp_sizes
from ckptflow.report import words
from ckptflow.source import hub
from ckptflow.source.settings import Source
from ckptflow.storage import Place
from flows.cli import command, terminal


def read(source: Source, with_weights: bool) -> Model:
    source = hub.fetch(source if with_weights else replace(source, stream=True))
    model = conversion.read(source)
    return replace(
        model, description=replace(model.description, path=source.hub or model.description.path)
    )


def describe(model: Model) -> dict[str, Any]:
    description, ties = model.description, model.description.arch.ties()
    distinct = [tensor for name, tensor in model.tensors.items() if name not in ties]
    valid = {name: valid_tp_sizes(description, layout) for name, layout in LAYOUTS.items()}
    return {
        "path": description.path,
        "layout": description.layout,
        "family": description.arch.category,
        "architecture": description.arch.settings | dict.fromkeys(description.missing_settings),
        "unstated": description.missing_settings,
        "assumptions": description.assumptions,
        "parallel": {
            name: getattr(description.options, name) for name in ("tp", "pp", "vpp", "ep")
        },
        "expert_tp": description.options.expert_tp,
        "dtypes": dict(Counter(tensor.dtype for tensor in distinct)),
        "tensors": len(distinct),
        "parameters": sum(tensor.size for tensor in distinct),
        "bytes": sum(stamp.size for stamp in description.files.values()),
        "files": len(description.files),
        "targets": targets_of(description),
        "valid_tp": {name: sizes for name, sizes in valid.items() if sizes},
        "valid_pp": valid_sizes(description, "num_layers"),
        "valid_ep": valid_sizes(description, "num_experts"),
        "iteration": description.iteration,
        "random_weights": description.attachments.random_weights,
        "notes": description.notes,
        "warnings": description.warnings,
    }


def _manifest_beside(description: Description) -> Manifest | None:
    """Only if it lists the weights that were read."""
    weights = Place(next(iter(description.files)))
    for folder in weights.parents[:3]:
        with suppress(CkptflowError):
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


def inspect() -> int:
    parser = command.parser("inspect", __doc__, "path")
    parser.add_argument("--fingerprint", action="store_true", help="also hash all the weights")
    arguments = command.parse(parser)
    source = command.source_of(arguments.path, arguments, "inspect")
    model = read(source, with_weights=arguments.fingerprint)
    description, found = model.description, describe(model)
    if arguments.fingerprint:
        with terminal.Progress("fingerprint", found["bytes"]) as tick:
            found["fingerprint"] = fingerprint(model, tick)
    made = _manifest_beside(description)
    terminal.answer(found | {"provenance": made and _provenance(made), "error": None})
    neutral = description.arch.neutral_settings()
    stated = [(k, v) for k, v in found["architecture"].items() if v != neutral.get(k)]
    lacking = (
        [missing_settings_message("It", description.missing_settings, {})]
        if description.missing_settings
        else []
    )
    unsupported_reason = (
        [f"No known family: {description.unsupported_reason}."]
        if description.unsupported_reason
        else []
    )
    on_disk = f"{show_size(found['bytes'])} in {count(found['files'], 'file')}"
    lines = [
        ("Checkpoint", words.source_text(description)),
        ("Model", description.arch.summary()),
        ("Family", found["family"]),
        ("Architecture", " ".join(f"{k}={v}" for k, v in stated if v and k != "shared")),
        *words.listed("Assuming", description.assumptions),
        ("Dtypes", ", ".join(f"{count(n, 'tensor')} of {d}" for d, n in found["dtypes"].items())),
        ("Size", f"{found['parameters']:,} parameters; {on_disk}"),
        ("Targets", ", ".join(found["targets"])),
        *(
            ("Valid TP", f"{name}: {', '.join(map(str, n))}")
            for name, n in found["valid_tp"].items()
        ),
        *words.listed("Valid PP", list(map(str, found["valid_pp"]))),
        *words.listed("Valid EP", list(map(str, found["valid_ep"]))),
        *(words.provenance(made) if made else []),
        *([("Fingerprint", found["fingerprint"])] if arguments.fingerprint else []),
    ]
    notes, warnings = unsupported_reason + description.notes, description.warnings + lacking
    terminal.show(
        lines + words.remarks(notes, warnings, [], description.attachments.random_weights)
    )
    return 0


def main() -> None:
    command.run(inspect, trouble=2)


if __name__ == "__main__":
    main()
