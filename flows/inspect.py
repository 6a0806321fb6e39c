"""Say what a checkpoint is, from its headers alone.

  python -m flows.inspect checkpoints/llama13b
  python -m flows.inspect codegeex_13b.pt --json model.num_heads=40

Exit status: 0, or 2 for trouble.
"""

import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ckptflow import conversion, report
from ckptflow.checks.fingerprint import fingerprint
from ckptflow.layouts import LAYOUTS
from ckptflow.model import Model, facts_of, lacking_facts
from ckptflow.output.plan import targets_of, valid_tp_sizes
from ckptflow.request import Source
from ckptflow.source import hub
from ckptflow.units import count, show_size
from flows.support import cli, terminal


def read(source: Source, with_weights: bool) -> Model:
    with tempfile.TemporaryDirectory() as scratch:
        source = hub.fetch(source, headers_into=None if with_weights else Path(scratch))
        model = conversion.read(source)[1]
    return replace(model, about=replace(model.about, path=source.hub or model.about.path))


def describe(model: Model) -> dict[str, Any]:
    about, ties = model.about, model.about.arch.ties()
    distinct = [tensor for name, tensor in model.tensors.items() if name not in ties]
    valid = {name: valid_tp_sizes(about, layout) for name, layout in LAYOUTS.items()}
    return {
        "path": about.path,
        "layout": about.layout,
        "family": about.arch.family(),
        "architecture": facts_of(about.arch) | dict.fromkeys(about.unstated),
        "unstated": about.unstated,
        "assumptions": about.assumptions,
        "parallel": {name: getattr(about.options, name) for name in ("tp", "pp", "vpp", "ep")},
        "dtypes": dict(Counter(tensor.dtype for tensor in distinct)),
        "tensors": len(distinct),
        "parameters": sum(tensor.size for tensor in distinct),
        "bytes": sum(stamp.size for stamp in about.files.values()),
        "files": len(about.files),
        "targets": targets_of(about),
        "valid_tp": {name: sizes for name, sizes in valid.items() if sizes},
        "random_weights": about.cargo.random_weights,
        "notes": about.notes,
        "warnings": about.warnings,
    }


def inspect() -> int:
    parser = cli.parser("inspect", __doc__, "path")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--fingerprint", action="store_true", help="also hash all the weights")
    arguments = cli.parse(parser)
    facts, base = cli.facts_and_base(arguments, "inspect")
    source = Source(path=arguments.path, facts=facts, base=base)
    model = read(source, with_weights=arguments.fingerprint)
    about, found = model.about, describe(model)
    if arguments.fingerprint:
        with terminal.Progress("fingerprint", found["bytes"]) as progress:
            found["fingerprint"] = fingerprint(model, progress.advance)
    if arguments.json:
        print(json.dumps(found, indent=2))
        return 0
    stated = found["architecture"].items()
    lacking = [lacking_facts("It", about.unstated, {})] if about.unstated else []
    no_family = [f"No known family: {about.no_family}."] if about.no_family else []
    on_disk = f"{show_size(found['bytes'])} in {count(found['files'], 'file')}"
    lines = [
        ("Checkpoint", report.source_text(about)),
        ("Model", about.arch.summary()),
        ("Family", found["family"]),
        ("Architecture", " ".join(f"{k}={v}" for k, v in stated if v and k != "shared")),
        *report.listed("Assuming", about.assumptions),
        ("Dtypes", ", ".join(f"{count(n, 'tensor')} of {d}" for d, n in found["dtypes"].items())),
        ("Size", f"{found['parameters']:,} parameters; {on_disk}"),
        ("Targets", ", ".join(found["targets"])),
        *(
            ("Valid TP", f"{name}: {', '.join(map(str, n))}")
            for name, n in found["valid_tp"].items()
        ),
        *([("Fingerprint", found["fingerprint"])] if arguments.fingerprint else []),
    ]
    notes, warnings = no_family + about.notes, about.warnings + lacking
    terminal.show(lines + report.remarks(notes, warnings, [], about.cargo.random_weights))
    return 0


def main() -> None:
    cli.run(inspect, trouble=2)


if __name__ == "__main__":
    main()
