"""Do again the conversion that an output's manifest records, and say if the bytes are the same.

  python -m flows.replay exports/iter_0001000 output.path=again
  python -m flows.replay exports/iter_0001000 source.path=/archive/exp1/iter_0001000

The output is the folder itself unless output.path says otherwise. Any key of convert may be given.
"""

from typing import Any

from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.conversion import Outcome
from ckptflow.layouts.checkpoint import MANIFEST, SUMS
from ckptflow.output.manifest import Manifest, read_manifest
from ckptflow.source import hub
from ckptflow.source.sidecar import read_sidecar, require_plugin
from ckptflow.storage import Place, existing_place, short_path
from ckptflow.stores.runs import find_step_of_weights
from flows.cli import batches, command, config, interpolation, results, terminal
from flows.cli.job import as_a_name
from flows.cli.results import Result
from flows.history import converting


def _get_mapping(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _source_path(manifest: Manifest) -> str:
    """Return the commit or the step that was read, even if the branch or tracker has moved on."""
    source = manifest.source
    if source.hub:
        return source.hub
    if manifest.computed.averaged:
        return manifest.computed.averaged[-1]
    step = next((find_step_of_weights(Place(file)) for file in source.files), None)
    if step and Place(source.path) in step.parents:
        return str(step)
    return str(source.path)


def _recorded_keys(manifest: Manifest) -> dict[str, Any]:
    """Return the recorded config keys that decide the output's bytes.

    The Python API records some of them elsewhere: under ``source.facts`` and ``target.options``.
    """
    source, target = (_get_mapping(manifest.config, group) for group in ("source", "target"))
    groups = {
        "model": _get_mapping(manifest.config, "model") | _get_mapping(source, "facts"),
        "source": source | {"path": _source_path(manifest)},
        "target": target | _get_mapping(target, "options"),
    }
    keys = {
        f"{group}.{key}": value for group, values in groups.items() for key, value in values.items()
    }
    for key in ("source.base", "source.tokenizer"):
        path = keys.get(key)
        if isinstance(path, str) and Place(path).is_local and not path.startswith("~"):
            keys[key] = str(Place(manifest.working_folder, path))
    if manifest.computed.base.startswith(hub.SCHEME):
        keys["source.base"] = manifest.computed.base
    if manifest.computed.averaged and not isinstance(keys.get("source.average"), int):
        keys["source.average"] = list(manifest.computed.averaged)
    keys["verify"], keys["output.checksum"] = manifest.verification.level, manifest.checksum
    replayable_keys = set(config.all_keys()) - {"model.name", "model.hub"}
    return {
        key: value for key, value in keys.items() if key in replayable_keys and value is not None
    }


def _to_overrides(keys: dict[str, Any], where: Place) -> list[str]:
    """Return the keys as Hydra overrides. A manifest is untrusted, so no ``${...}`` is resolved."""
    escaped_values = {key: interpolation.escaped(value) for key, value in keys.items()}
    for key, value in keys.items():
        if "${" in str(value) and not (key in interpolation.PATHS and isinstance(value, str)):
            raise CkptflowError(f"{where} has a {key} that ckptflow did not write.")
    return list(batches.to_overrides(escaped_values))


def _find_differing_files(before: Manifest, outcome: Outcome) -> list[str]:
    old, new = before.files, outcome.manifest.files

    def is_same(name: str) -> bool:
        if name not in old or name not in new:
            return name in SUMS.values()  # which output.checksum names
        if old[name].algorithm != new[name].algorithm:
            return old[name].matches(outcome.path / name)
        return old[name].hexdigest == new[name].hexdigest

    return sorted(name for name in old | new if not is_same(name))


def replay() -> int:
    arguments = command.parse(command.parser("replay", __doc__, "folder"))
    folder = existing_place(arguments.folder, "the folder")
    if not (folder / MANIFEST).is_file():
        raise CkptflowError(f"{folder} has no {MANIFEST}, so it is no output of ckptflow.")
    manifest = read_manifest(folder)
    if manifest.source.layout == "random":
        raise CkptflowError(f"{folder} is a sample, and was converted from nothing.")
    if manifest.computed.transformed is not None:
        raise CkptflowError(
            f"{folder} was written with a transform, and a manifest holds no code. "
            "Run the program that wrote it again."
        )
    require_plugin(read_sidecar(folder), str(folder))
    # Choosing a group again, as in target=hf, drops the keys that were recorded under it.
    replaced_groups = tuple(f"{each.partition('=')[0]}." for each in arguments.overrides)
    keys = {
        key: value
        for key, value in _recorded_keys(manifest).items()
        if key == "source.path" or not key.startswith(replaced_groups)
    }
    overrides = _to_overrides(keys | {"output.path": as_a_name(str(folder))}, folder / MANIFEST)
    result = Result(config.compose([*overrides, *arguments.overrides], arguments.config_dir))
    converting.convert_each([result])
    if result.outcome:
        differing = _find_differing_files(manifest, result.outcome)
        verdict = (
            f"other bytes in {join_first_few(differing)} than" if differing else "the same bytes as"
        )
        terminal.print_lines([("Replay", f"{verdict} {short_path(folder)} was written with")])
        terminal.answer(result.to_json() | {"differing_files": differing})
    return results.print_final_report([result], several=False)


def main() -> None:
    command.run(replay)


if __name__ == "__main__":
    main()
