"""``source.average``: the mean of several checkpoints, which may be in different layouts."""

from collections.abc import Iterator

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, bullets
from ckptflow.base.units import count
from ckptflow.families import Unsupported
from ckptflow.layouts.checkpoint import Description, Model, Replica
from ckptflow.source import hub
from ckptflow.source.locate import Locator
from ckptflow.source.rename import permute_heads
from ckptflow.source.settings import Source
from ckptflow.storage import Place, existing_place
from ckptflow.stores import readiness, runs
from ckptflow.tensors.dtypes import FLOATS
from ckptflow.tensors.operations import cast, mean, shift
from ckptflow.tensors.recipes import Shifted, Tensor

# These keys of config.json differ between saves of one model.
_INCIDENTAL_KEYS = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")


def list_inputs(source: Source, locator: Locator) -> list[Source]:
    """Return the checkpoints to read. The last gives the output its config and tokenizer."""
    if source.average is None:
        return [source]
    single = replace(source, average=None)
    if isinstance(source.average, int):
        steps = _list_last_steps(single, source.average, locator)
        return [replace(single, path=str(step)) for step in steps]
    listed = (replace(single, path=path, hub=None, unfetched=[]) for path in source.average)
    inputs = [
        hub.fetch(each, locator) if each.path.startswith(hub.SCHEME) else each for each in listed
    ]
    places = [existing_place(each.path, "source.average").resolve() for each in inputs]
    own = existing_place(source.path, "source.path").resolve()
    if len(set(places)) < len(places):
        raise CkptflowError(f"source.average names {max(places, key=places.count)} twice.")
    if not any(place.is_relative_to(own) for place in places):
        raise CkptflowError(
            f"source.average does not name source.path, {source.path}, nor a step of it. "
            "Add it to the list, or set source.path to one of those."
        )
    if own in places:
        inputs.append(inputs.pop(places.index(own)))
    return inputs


def _list_last_steps(source: Source, wanted: int, locator: Locator) -> list[Place]:
    """Return the step that the source is, or its run's latest, after the steps before it."""
    located = locator.find_weights(source)
    path = Place(located.path)
    # Beside its steps, a finished run may have the final weights, which are no step.
    last = runs.find_step_of_weights(Place(next(iter(located.weights))))
    last = last or (readiness.last_step(path) if path.is_dir() else None)
    steps = runs.list_steps_up_to(last) if last else []
    if len(steps) < wanted:
        found = f"{last.parent} has {len(steps)} up to {last.name}" if last else f"{path} has none"
        raise CkptflowError(
            f"source.average={wanted} needs {count(wanted, 'step')}, and {found}. Lower it, or "
            "give a list of checkpoints."
        )
    # Each step has the model at the same place, such as verl's actor.
    within_step = path.relative_to(last).parts if last in path.parents else ()
    return [step.joinpath(*within_step) for step in steps[-wanted:]]


def average(models: list[Model], source: Source) -> Model:
    """Return the mean of the models' tensors, rounded once, to the dtype that will be written."""
    last = models[-1]
    for model in models[:-1]:
        _require_same_config(model.description, last.description)
    models = [permute_heads(model, last.rotary) for model in models]
    arch, replicas = last.description.arch, [each for model in models for each in model.replicas]
    tensors = {}
    for name, tensor in last.tensors.items():
        parts = [model.tensors[name] for model in models]
        if len(set(parts)) == 1:  # from a base that they share
            tensors[name] = tensor
        elif all(part.dtype in FLOATS for part in parts):
            tensors[name] = _mean(parts, arch.cast(name, tensor, source.target_dtype).dtype, name)
        else:
            tensors[name] = tensor
            replicas += _check_equal(name, models)
    tensors |= {name: tensors[original] for name, original in arch.ties().items()}
    description = _merge_descriptions([model.description for model in models])
    if isinstance(source.average, int):
        description = replace(description, path=str(existing_place(source.path, "source.path")))
    return replace(last, description=description, tensors=tensors, replicas=replicas)


def _mean(parts: list[Tensor], dtype: str, name: str) -> Tensor:
    # Norms that every file stores minus 1 are averaged as stored, since adding 1 rounds them.
    shifted = [part for part in parts if isinstance(part, Shifted)]
    if len(shifted) == len(parts) and len({part.by for part in shifted}) == 1:
        return shift(cast(mean([part.base for part in shifted]), dtype, name), shifted[0].by)
    return cast(mean(parts), dtype, name)


def _check_equal(name: str, models: list[Model]) -> Iterator[Replica]:
    """Yield the checks that a tensor of integers, which has no mean, is the same in all models."""
    *others, last = models
    for model in others:
        conflict = (
            f"{name} is {last.tensors[name].dtype}, so it cannot be averaged, and it differs "
            f"between {model.description.path} and {last.description.path}."
        )
        yield Replica(name, "", name, last.tensors[name], model.tensors[name], conflict)


def _require_same_config(one: Description, other: Description) -> None:
    settings = [dict(each.known_settings) for each in (one, other)]
    for each, values in zip((one, other), settings, strict=True):
        if isinstance(each.arch, Unsupported):
            config = each.attachments.hf_config
            values |= {key: config[key] for key in config if key not in _INCIDENTAL_KEYS}
        if one.layout == other.layout:  # each layout has its own names for these
            unknown = (setting for setting in each.unknown_settings if setting.may_change_outputs)
            values |= dict(setting.text.partition("=")[::2] for setting in unknown)
    if settings[0] == settings[1]:
        settings = [dict(each.arch.shapes()) for each in (one, other)]
    first, second = settings
    problems = [
        f"{name}: {first.get(name, 'none')!s:.60} against {second.get(name, 'none')!s:.60}"
        for name in first | second
        if first.get(name) != second.get(name)
    ]
    if problems:
        raise CkptflowError(
            f"source.average needs checkpoints of one model, and {one.path} differs from "
            f"{other.path}.{bullets(problems)}"
        )


def _merge_descriptions(inputs: list[Description]) -> Description:
    """Return the last description, with the files, assumptions and warnings of all."""
    last = inputs[-1]

    def collect(field: str) -> list[str]:
        return list(dict.fromkeys(text for each in inputs for text in getattr(each, field)))

    unknown_settings = dict.fromkeys(
        setting for each in inputs for setting in each.unknown_settings
    )
    return replace(
        last,
        files={path: stamp for each in inputs for path, stamp in each.files.items()},
        computed=replace(last.computed, averaged=tuple(each.path for each in inputs)),
        assumptions_by_setting={
            name: text for each in inputs for name, text in each.assumptions_by_setting.items()
        },
        unknown_settings=list(unknown_settings),
        completeness_unchecked=max(each.completeness_unchecked for each in inputs),
        class_assumptions=collect("class_assumptions"),
        not_read=collect("not_read"),
        unaccounted=collect("unaccounted"),
        warnings=collect("warnings"),
    )
