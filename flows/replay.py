"""Do again the conversion that an output's manifest records, and say if the bytes are the same.

  python -m flows.replay exports/iter_0001000 output.path=again
  python -m flows.replay exports/iter_0001000 source.path=/archive/exp1/iter_0001000

The output is the folder itself unless output.path says otherwise. Any key of convert may be given.
"""

from typing import Any

from ckptflow.base.errors import CkptflowError, some
from ckptflow.layouts.checkpoint import MANIFEST
from ckptflow.output.manifest import Manifest, read_manifest
from ckptflow.source import hub
from ckptflow.storage import Place, existing_place, short_path
from ckptflow.stores.runs import step_holding
from flows.cli import batches, command, config, results, terminal, typed_paths
from flows.cli.job import as_a_name
from flows.cli.results import Result
from flows.history import converting


def _mapping(holder: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := holder.get(key), dict) else {}


def _source_path(manifest: Manifest) -> str:
    """The same commit and the same step, wherever the branch or the tracker is by now."""
    source = manifest.source
    step = next((step_holding(Place(file)) for file in source.files), None)
    return source.hub or str(step if step and Place(source.path) in step.parents else source.path)


def _recorded(manifest: Manifest) -> dict[str, Any]:
    """What decides the bytes, by key. The Python API records it in a shape of its own."""
    source, target = (_mapping(manifest.config, group) for group in ("source", "target"))
    groups = {
        "model": _mapping(manifest.config, "model") | _mapping(source, "facts"),
        "source": source | {"path": _source_path(manifest)},
        "target": target | _mapping(target, "options"),
    }
    keys = {f"{g}.{key}": value for g, held in groups.items() for key, value in held.items()}
    for key in ("source.base", "source.tokenizer"):
        if isinstance(path := keys.get(key), str) and Place(path).is_local and path[:1] != "~":
            keys[key] = str(Place(manifest.working_folder, path))
    if manifest.computed.base.startswith(hub.SCHEME):
        keys["source.base"] = manifest.computed.base
    keys["verify"] = manifest.verification.level
    known = set(config.all_keys()) - {"model.name", "model.hub"}
    return {key: value for key, value in keys.items() if key in known and value is not None}


def _as_overrides(keys: dict[str, Any], where: Place) -> list[str]:
    """A manifest is a file like any other: nothing in it is resolved."""
    typed = {key: typed_paths.escaped(value) for key, value in keys.items()}
    for key, value in keys.items():
        if "${" in str(value) and not (key in typed_paths.PATHS and isinstance(value, str)):
            raise CkptflowError(f"{where} has a {key} that ckptflow did not write.")
    return list(batches.overrides_of(typed))


def replay() -> int:
    arguments = command.parse(command.parser("replay", __doc__, "folder"))
    folder = existing_place(arguments.folder, "the folder")
    if not (folder / MANIFEST).is_file():
        raise CkptflowError(f"{folder} has no {MANIFEST}, so it is no output of ckptflow.")
    if (manifest := read_manifest(folder)).source.layout == "random":
        raise CkptflowError(f"{folder} is a sample, and was converted from nothing.")
    chosen_anew = tuple(f"{each.partition('=')[0]}." for each in arguments.overrides)
    keys = {
        k: v
        for k, v in _recorded(manifest).items()
        if k == "source.path" or not k.startswith(chosen_anew)
    }
    overrides = _as_overrides(keys | {"output.path": as_a_name(str(folder))}, folder / MANIFEST)
    result = Result(config.compose([*overrides, *arguments.overrides], arguments.config_dir))
    converting.convert_each([result])
    if result.outcome:
        then, now = (
            {n: f.sha256 for n, f in m.files.items()} for m in (manifest, result.outcome.manifest)
        )
        differing = sorted(name for name in then | now if then.get(name) != now.get(name))
        verdict = f"other bytes in {some(differing)} than" if differing else "the same bytes as"
        terminal.show([("Replay", f"{verdict} {short_path(folder)} was written with")])
        terminal.answer(result.document() | {"differing_files": differing})
    return results.conclude([result], several=False)


def main() -> None:
    command.run(replay)


if __name__ == "__main__":
    main()
