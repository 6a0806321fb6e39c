"""The Python API. See docs/python.md."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import msgspec
from msgspec.structs import replace

from ckptflow import conversion
from ckptflow.base.encoding import as_json_dict
from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.base.runner import Progress, Runner, Tick
from ckptflow.base.units import count, show_size
from ckptflow.checks.diff import Diff, diff_models
from ckptflow.checks.fingerprint import canonical, fingerprint
from ckptflow.checks.published import verify_folder
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Model, Options
from ckptflow.layouts.entries import build_stored
from ckptflow.layouts.table import Entry
from ckptflow.model.settings import Settings
from ckptflow.output.settings import Checksum, Level, Request, make_target
from ckptflow.plugin_loader import load_plugins
from ckptflow.source import hub
from ckptflow.source.locate import Locator
from ckptflow.source.quantised import find_quantisation
from ckptflow.source.settings import RAW, REPLICA_TOLERANCE, Source
from ckptflow.source.transform import Transform, as_torch, require_torch
from ckptflow.storage import Place, existing_place
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader

if TYPE_CHECKING:
    import torch

PathLike = str | os.PathLike[str]
Average = int | Sequence[PathLike] | None
_INTERNAL_FIELDS = (
    "base_hub",
    "keep_source_keys",
    "quantize",
    "resharding",
    "target_dtype",
    "unfetched",
)


class OpenCheckpoint:
    """A checkpoint in any layout, as logical tensors. Only headers have been read."""

    def __init__(self, source: Source) -> None:
        self._locator = Locator()
        self._source = hub.fetch(source, self._locator)
        model = conversion.read(self._source, self._locator)
        self._model, self._tensors = model, canonical(model)
        self.layout: str = model.description.layout
        self.family: str = model.description.arch.category
        settings = model.description.arch.settings
        self.architecture: Settings = settings | dict.fromkeys(model.description.missing_settings)
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        self.components = model.tensor_names_by_component()

    def __repr__(self) -> str:
        description = self._model.description
        return f"<OpenCheckpoint {description.path!r}: {self.layout}, {description.arch.summary()}>"

    def tensor(self, name: str) -> "torch.Tensor":
        """Read one tensor, by its logical or its Hugging Face name.

        It is whole, unpadded, and in Hugging Face's rotary order.
        """
        require_torch("tensor()")
        recipe = self._tensors.get(name) or self._by_own_key.get(name)
        if recipe is None and name in self._hf_entries:
            recipe = build_stored(self._hf_entries[name], self._tensors)
        if recipe is None:
            raise CkptflowError(
                f"{self._model.description.path} has no tensor {name}; see .shapes and .hf_shapes."
            )
        with Reader() as reader:
            return as_torch(reader.read(recipe), recipe.dtype)

    @property
    def hf_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor that the model has in Hugging Face's layout, by its key."""
        return {key: entry.shape for key, entry in self._hf_entries.items()}

    @cached_property
    def _hf_entries(self) -> dict[str, Entry]:
        layout, arch = LAYOUTS["hf"], self._model.description.arch
        if not isinstance(arch, layout.architectures):
            return {}
        return {entry.key: entry for entry in layout.entries_to_write(arch, Options())}

    @cached_property
    def _by_own_key(self) -> dict[str, Tensor]:
        """A Hugging Face folder's tensors by the keys in its files, which may be unusual ones."""
        if not self.layout.startswith("hf") or self._source.average:
            return {}
        raw = replace(self._source, treat_as=RAW, settings={}, override={}, skip=(), from_base=())
        return conversion.read(raw, self._locator).tensors

    def fingerprint(self) -> str:
        return fingerprint(self._model)


class Converted(NamedTuple):
    path: Path | str  # text, for a bucket
    up_to_date: bool
    manifest: dict[str, Any]  # the content of conversion.json

    def __repr__(self) -> str:
        state = "up to date" if self.up_to_date else self.manifest["verification"]["verdict"]
        return f"<Converted {str(self.path)!r}: {self.manifest['settings']['layout']}, {state}>"


class Planned(NamedTuple):
    path: Path | str
    files: dict[str, int]  # the size of each
    assumptions: list[str]
    warnings: list[str]

    def __repr__(self) -> str:
        size = show_size(sum(self.files.values()))
        return f"<Planned {str(self.path)!r}: {size} in {count(len(self.files), 'file')}>"


class Verified(NamedTuple):
    intact: bool
    problems: list[str]
    manifest: dict[str, Any]

    def __bool__(self) -> bool:
        return self.intact

    def __repr__(self) -> str:
        return f"<Verified: {'intact' if self.intact else join_first_few(self.problems)}>"


def _public_path(place: Place) -> Path | str:
    return Path(place) if place.is_local else str(place)


def _progress_from(callback: Callable[[str, int, int], object]) -> Progress:
    """Adapt a callback that takes a label, the bytes done and the total to the runner's form."""

    @contextmanager
    def progress(label: str, total: int) -> Iterator[Tick]:
        done, one_at_a_time = 0, threading.Lock()

        def tick(nbytes: int) -> None:
            nonlocal done
            with one_at_a_time:
                done = min(done + nbytes, total)
                callback(label, done, total)

        yield tick
        tick(total)

    return progress


def _optional_path(path: PathLike | None) -> str | None:
    return os.fspath(path) if path else None


def _as_tuple(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _make_source(
    path: PathLike,
    settings: Settings | None,
    base: PathLike | None,
    skip: Sequence[str],
    ignore: Sequence[str],
    override: Settings | None,
    **others: Any,
) -> Source:
    load_plugins()  # first, since treat_as may name a plugin's family
    return Source(
        path=os.fspath(path),
        settings=settings or {},
        base=_optional_path(base),
        skip=_as_tuple(skip),
        ignore=_as_tuple(ignore),
        override=override or {},
        **others,
    )


def read_model(source: Source) -> Model:
    """Read one side of a comparison. Quantised weights are decoded without being asked."""
    locator = Locator()
    source = hub.fetch(source, locator)
    if find_quantisation(locator.find_weights(source)):
        source = replace(source, dequantize=True)
    return conversion.read(source, locator)


def _steps_or_paths(average: Average) -> Any:
    if isinstance(average, list | tuple):
        return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in average]
    return average


def open_checkpoint(
    path: PathLike,
    *,
    model: Settings | None = None,
    base: PathLike | None = None,
    skip: Sequence[str] = (),
    from_base: Sequence[str] = (),
    ignore: Sequence[str] = (),
    treat_as: str | None = None,
    override: Settings | None = None,
    dequantize: bool = False,
    stream: bool = False,
    state_dict: str | None = None,
    average: Average = None,
) -> OpenCheckpoint:
    others = {"treat_as": treat_as, "dequantize": dequantize, "stream": stream}
    others |= {"state_dict": state_dict, "average": _steps_or_paths(average)}
    source = _make_source(
        path, model, base, skip, ignore, override, from_base=_as_tuple(from_base), **others
    )
    return OpenCheckpoint(source)


def diff(
    a: PathLike,
    b: PathLike,
    *,
    model: Settings | None = None,
    base: PathLike | None = None,
    skip: Sequence[str] = (),
    ignore: Sequence[str] = (),
    treat_as: str | None = None,
    override: Settings | None = None,
    dequantize: bool = False,
    stream: bool = False,
    tolerance: float | None = None,
) -> Diff:
    others = {"treat_as": treat_as, "dequantize": dequantize, "stream": stream}
    sources = (_make_source(path, model, base, skip, ignore, override, **others) for path in (a, b))
    first, second = map(read_model, sources)
    return diff_models(first, second, tolerance=tolerance)


def verify(path: PathLike, *, allow_extra: bool = False) -> Verified:
    """Check an output folder against its checksums and its manifest."""
    load_plugins()
    manifest, problems = verify_folder(
        existing_place(os.fspath(path), "the path"), allow_extra=allow_extra
    )
    return Verified(not problems, problems, as_json_dict(manifest))


@overload
def convert(
    source: PathLike, output: PathLike, target: str = ..., *, dry_run: Literal[True], **more: Any
) -> Planned: ...
@overload
def convert(source: PathLike, output: PathLike, target: str = ..., **more: Any) -> Converted: ...
def convert(
    source: PathLike,
    output: PathLike,
    target: str = "hf",
    *,
    model: Settings | None = None,
    base: PathLike | None = None,
    tokenizer: PathLike | None = None,
    skip: Sequence[str] = (),
    from_base: Sequence[str] = (),
    ignore: Sequence[str] = (),
    treat_as: str | None = None,
    override: Settings | None = None,
    dequantize: bool = False,
    stream: bool = False,
    state_dict: str | None = None,
    average: Average = None,
    transform: Transform | None = None,
    on_nan: Literal["warn", "fail"] = "warn",
    replica_tolerance: float = REPLICA_TOLERANCE,
    checklist: bool = False,
    verify: Level = "exact",
    overwrite: bool = False,
    checksum: Checksum = "sha256",
    dry_run: bool = False,
    workers: int | None = None,
    progress: Callable[[str, int, int], object] | None = None,
    **target_settings: Any,
) -> Any:
    """Convert a checkpoint. Return a ``Converted`` or, for a dry run, a ``Planned``.

    ``target_settings`` are the ``target.*`` keys, such as ``tp``.
    """
    if workers is not None and (type(workers) is not int or workers < 1):
        raise CkptflowError("workers must be a whole number, 1 or more.")
    if transform is not None:
        require_torch("transform")
        if not callable(transform):
            raise CkptflowError("transform must be a function of a tensor's name and the tensor.")
    origin = _make_source(
        source,
        model,
        base,
        skip,
        ignore,
        override,
        tokenizer=_optional_path(tokenizer),
        from_base=_as_tuple(from_base),
        treat_as=treat_as,
        dequantize=dequantize,
        stream=stream,
        state_dict=state_dict,
        average=_steps_or_paths(average),
        on_nan=on_nan,
        replica_tolerance=replica_tolerance,
        checklist=checklist,
    )
    chosen = make_target(target, **target_settings)
    request = Request(
        source=origin,
        target=chosen,
        output=os.fspath(output),
        overwrite=overwrite,
        checksum=checksum,
        verify=verify,
        transform=transform,
        config=msgspec.to_builtins({"source": origin, "target": chosen, "verify": verify}),
    )
    for internal in _INTERNAL_FIELDS:
        del request.config["source"][internal]
    if dry_run:
        planned = conversion.dry_run(request)
        sizes, described = planned.plan.sizes, planned.plan.output
        return Planned(
            _public_path(planned.folder), sizes, described.assumptions, described.warnings
        )
    runner = Runner(workers, _progress_from(progress) if progress else None)
    path, manifest, up_to_date = conversion.convert(request, runner)
    return Converted(_public_path(path), up_to_date, as_json_dict(manifest))
