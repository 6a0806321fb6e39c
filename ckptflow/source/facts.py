"""Settles an architecture: the layout's files, then ckptflow.json, then presets and model.*."""

from typing import Any, NamedTuple

import msgspec

from ckptflow.errors import CkptflowError, bullets
from ckptflow.families import Opaque
from ckptflow.families.base import Architecture, Facts
from ckptflow.families.clip import TOWER_ONLY, Clip
from ckptflow.layouts.base import Found
from ckptflow.model import RECORD, lacking_facts
from ckptflow.source.record import Record

# Facts that say nothing about the weights themselves, so training or a user may change them.
_FREE = ("context_length",)
_QUIET_DEFAULTS = ("model_type", "tied_embeddings")


class Settled(NamedTuple):
    arch: Any
    assumed: list[str]
    unstated: list[str]
    warnings: list[str]


def settle(found: Found, record: Record, given: Facts, path: str) -> Settled:
    family, facts, warnings = found.family, dict(found.facts), []
    if family is Opaque:
        if given:
            raise CkptflowError(
                f"{path} is of no known family ({found.no_family}), so model= and model.* do not "
                "apply. Leave them out."
            )
        return Settled(build(family, facts, path), [], [], [])
    if record.family == family.family():
        _merge_record(facts, record.architecture, path)
    warnings += _merge_given(facts, given, family, record.random_weights, path)
    assumed = [name for name in found.defaults if name not in facts]
    placeholders = family.PLACEHOLDERS | found.placeholders
    if facts.get("rope_type") == "llama3":
        placeholders |= {"rope_factor": 8.0}
    unstated = [name for name in placeholders if name not in facts and name not in assumed]
    for name in assumed:
        if name not in _QUIET_DEFAULTS:
            warnings.append(
                f"The files do not state {name}; took {found.defaults[name]}. "
                f"Set model.{name} if that is wrong."
            )
    if "model_type" in family.__struct_fields__ and "model_type" not in facts | found.defaults:
        assumed.append("model_type")
    arch = build(family, placeholders | found.defaults | facts, path, unstated)
    return Settled(arch, assumed, unstated, warnings)


def _merge_record(facts: Facts, recorded: Facts, path: str) -> None:
    conflicts = [
        f"{name} is {facts[name]!r} in the files and {value!r} in {RECORD}"
        for name, value in recorded.items()
        if facts.setdefault(name, value) != value and name not in _FREE
    ]
    if conflicts:
        raise CkptflowError(
            f"{path} disagrees with its {RECORD}. If you changed the model on purpose, delete "
            f"{RECORD}.{bullets(conflicts)}"
        )


def _merge_given(
    facts: Facts, given: Facts, family: type[Architecture], sample: bool, path: str
) -> list[str]:
    if foreign := [name for name in given if name not in family.__struct_fields__]:
        raise CkptflowError(
            f"{path} holds a {family.TITLE}, which has no {', '.join(foreign[:4])}. "
            "Choose another preset, or model=auto."
        )
    warnings, conflicts = [], []
    for name, value in given.items():
        if family is Clip and name in TOWER_ONLY and not facts.get("text_num_layers"):
            continue  # a preset describes the whole model, and the files may hold the tower alone
        if facts.setdefault(name, value) == value or (sample and name == "num_layers"):
            continue
        disagreement = f"{name} is {facts[name]!r} in the files and {value!r} in model.{name}"
        if type(value) is int and name not in (*_FREE, "rope_theta", "rope_factor"):
            conflicts.append(disagreement)
        else:
            warnings.append(f"{disagreement}; took the files' value.")
    if conflicts:
        raise CkptflowError(
            f"{path} is not the model that the preset or model.* describes. Choose another "
            f"preset, or model=auto.{bullets(conflicts)}"
        )
    return warnings


def _typed(field: msgspec.structs.FieldInfo, value: Any) -> Any:
    """Checked before anything is derived from it, so that an error names the fact at fault."""
    if type(value) is float and value.is_integer() and abs(value) < 1 << 53:
        value = int(value)  # some JSON writers give every number a point
    try:
        return msgspec.convert(value, field.type)
    except msgspec.ValidationError as error:
        shown = f"{value!r:.40}" if isinstance(value, str | int | float) else type(value).__name__
        raise ValueError(f"{field.name} is {shown} ({error})") from None


def build(
    family: type[Architecture], facts: Facts, path: str, unstated: list[str] | None = None
) -> Any:
    fields = msgspec.structs.fields(family)
    try:
        facts = facts | {f.name: _typed(f, facts[f.name]) for f in fields if f.name in facts}
        facts = family.derive(facts) | facts
        lacking = [f.name for f in fields if f.required and f.name not in facts]
        if "num_heads" in lacking:  # the shapes give these two once that is known
            lacking = [name for name in lacking if name not in ("head_dim", "num_kv_heads")]
        if lacking:
            raise CkptflowError(lacking_facts(path, lacking + (unstated or [])))
        return msgspec.convert(facts, family)
    except (ArithmeticError, TypeError, ValueError, msgspec.ValidationError) as error:
        problem = str(error).replace("`$.", "`")
        raise CkptflowError(
            f"The architecture of {path} is impossible or above the limits: {problem}. "
            "Check its config and model.*."
        ) from None
