"""Finds a source's files and tells its layout."""

from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, some
from ckptflow.containers import WEIGHT_SUFFIXES, distributed
from ckptflow.containers.base import refuse_wrapping
from ckptflow.containers.state_dict import read_state_dict, unwrapped
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import Layout, existing
from ckptflow.layouts.checkpoint import MANIFEST
from ckptflow.layouts.megatron.folders import iteration_folder, places_of_weights
from ckptflow.source.settings import Source
from ckptflow.source.surroundings import Surroundings, surroundings_of
from ckptflow.storage import Place, Stamp, existing_place
from ckptflow.storage.files import reject_placeholder, stamps

_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "rng_state", "scaler")


class SourceFiles(Struct, frozen=True):
    """Every file that loading may open. While this stays the same, so does what is loaded."""

    path: str
    layout: str
    root: str
    weights: dict[str, Stamp]
    notes: list[str]
    surroundings: Surroundings = Surroundings()
    others: dict[str, Stamp] = {}  # configs and side files


def locate(source: Source) -> SourceFiles:
    located = locate_weights(source)
    weights = list(map(Place, located.weights))
    root, path = Place(located.root), Place(located.path)
    outer = places_of_weights(path)[0] if path in root.parents else root
    around = surroundings_of(LAYOUTS[located.layout], weights, root, outer, source)
    others = map(Place, [*around.configs, *around.side_files.values()])
    return replace(
        located, surroundings=around, others=stamps(p for p in others if p.name != MANIFEST)
    )


def locate_weights(source: Source) -> SourceFiles:
    path = existing_place(source.path, "source.path")
    if path.is_file() and (path.name.endswith(".index.json") or path.name == "config.json"):
        path = path.parent
    named = [each for each in LAYOUTS.values() if source.layout in ("auto", each.source)]
    layouts = named or [LAYOUTS[source.layout]]
    place = _place_with_weights(path, layouts) if path.is_dir() else path
    layout, files, notes = _in_folder(place, layouts) if place.is_dir() else _lone(place, layouts)
    for file in files:
        # A rank with nothing to save leaves its file empty.
        if file.suffix != ".distcp" or not file.is_file() or file.size():
            refuse_wrapping(file, reject_placeholder(file))
    return SourceFiles(str(path), layout.name, str(layout.root(place)), stamps(files), notes)


def _place_with_weights(folder: Place, layouts: list[Layout]) -> Place:
    places = places_of_weights(folder)
    if len(places) == 1:
        return places[0]
    holding = (place for place in places if any(layout.find(place) for layout in layouts))
    return next(holding, places[0])


def _in_folder(folder: Place, layouts: list[Layout]) -> tuple[Layout, list[Place], list[str]]:
    loose = sorted(
        path
        for path in folder.iterdir()
        if path.suffix in WEIGHT_SUFFIXES
        and not path.is_dir()
        and not path.name.startswith((".", *_NOT_WEIGHTS))
    )
    for layout in layouts:
        if files := layout.find(folder):
            others = [p.name for p in loose if p not in files]
            taken = some((str(p.relative_to(folder)) for p in files), 2)
            note = f"Took the {layout.name} weights ({taken}), and not {some(others, 2)}."
            return layout, files, [note] if others else []
    if existing(iteration_folder(folder), distributed.INDEX):
        raise CkptflowError(
            f"{folder} is an FSDP or plain torch distributed checkpoint (it has no metadata.json), "
            "which is not supported. Save a full state dict, or Megatron's torch_dist."
        )
    if existing(folder, "adapter_config.json"):
        raise CkptflowError(
            f"{folder} is a LoRA adapter, which is not supported. Merge it into its model first."
        )
    if len(loose) == 1:
        return _lone(loose[0], layouts)
    held = sorted(path.name for path in folder.iterdir())
    kinds = "known" if len(layouts) == len(LAYOUTS) else layouts[0].source
    raise CkptflowError(
        f"{folder} holds no checkpoint in a {kinds} layout; it has {some(held, 6) or 'nothing'}. "
        "Set source.path to the folder or the file with the weights."
    )


def _lone(file: Place, layouts: list[Layout]) -> tuple[Layout, list[Place], list[str]]:
    for layout in layouts:
        with suppress(CkptflowError):  # other weights in the folder may be broken
            if layout.find(file.parent) == [file]:
                return layout, [file], []
    keys = unwrapped(read_state_dict(file, []), file, known_names=False).keys()
    keys_without_ddp = {key.replace("module.", "") for key in keys}
    # Hugging Face takes any state dict, so it is asked last.
    for layout in sorted(layouts, key=lambda each: each.source == "hf"):
        if layout.claims(keys_without_ddp):
            return layout, [file], []
    raise CkptflowError(
        f"{file} is not in the {layouts[0].source} layout: it holds {some(keys, 3)}. "
        "Leave source at auto."
    )
