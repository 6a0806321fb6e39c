"""The Python API. See docs/python.md."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from ckptflow import conversion
from ckptflow.checks.diff import Diff, diff_models
from ckptflow.checks.fingerprint import canonical, fingerprint
from ckptflow.errors import CkptflowError
from ckptflow.families.base import Facts
from ckptflow.model import Model, facts_of
from ckptflow.request import REPLICA_TOLERANCE, Level, Request, Source, make_target
from ckptflow.source import hub
from ckptflow.tensors.stream import Reader

if TYPE_CHECKING:
    import torch

Location = str | os.PathLike[str]


class OpenCheckpoint:
    """A checkpoint in any layout, as logical tensors. Only headers have been read."""

    def __init__(self, model: Model) -> None:
        self._model, self._tensors = model, canonical(model)
        self.layout: str = model.about.layout
        self.family: str = model.about.arch.family()
        facts = facts_of(model.about.arch)
        self.architecture: Facts = facts | dict.fromkeys(model.about.unstated)
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

    def tensor(self, name: str) -> "torch.Tensor":
        """Read one tensor: whole, unpadded, and in Hugging Face's rotary order."""
        import torch

        if name not in self._tensors:
            raise CkptflowError(f"{self._model.about.path} has no tensor {name}; see .shapes.")
        recipe = self._tensors[name]
        with Reader() as reader:
            return torch.from_numpy(reader.read(recipe)).view(getattr(torch, recipe.dtype))

    def fingerprint(self) -> str:
        return fingerprint(self._model)


class Conversion(NamedTuple):
    path: Path
    up_to_date: bool
    manifest: dict[str, Any]  # the content of conversion.json


def _text(path: Location | None) -> str | None:
    return os.fspath(path) if path else None


def read_model(path: Location, facts: Facts | None, base: Location | None) -> Model:
    source = Source(path=os.fspath(path), facts=facts or {}, base=_text(base))
    return conversion.read(hub.fetch(source))[1]


def open_checkpoint(
    path: Location, *, model: Facts | None = None, base: Location | None = None
) -> OpenCheckpoint:
    return OpenCheckpoint(read_model(path, model, base))


def diff(
    a: Location, b: Location, *, model: Facts | None = None, base: Location | None = None
) -> Diff:
    return diff_models(read_model(a, model, base), read_model(b, model, base))


def convert(
    source: Location,
    output: Location,
    target: str = "hf",
    *,
    model: Facts | None = None,
    base: Location | None = None,
    tokenizer: Location | None = None,
    replica_tolerance: float = REPLICA_TOLERANCE,
    checklist: bool = False,
    verify: Level = "exact",
    overwrite: bool = False,
    **settings: Any,
) -> Conversion:
    """``settings`` are the ``target.*`` keys, such as ``tp=4`` or ``dtype="float16"``."""
    origin = Source(
        path=os.fspath(source),
        tokenizer=_text(tokenizer),
        base=_text(base),
        facts=model or {},
        replica_tolerance=replica_tolerance,
        checklist=checklist,
    )
    chosen = make_target(target, **settings)
    request = Request(
        source=origin,
        target=chosen,
        output=os.fspath(output),
        overwrite=overwrite,
        verify=verify,
        config=msgspec.to_builtins({"source": origin, "target": chosen, "verify": verify}),
    )
    for internal in ("opaque", "unfetched"):
        del request.config["source"][internal]
    path, manifest, up_to_date = conversion.run(request)
    return Conversion(path, up_to_date, msgspec.json.decode(msgspec.json.encode(manifest)))
