"""Finds a source's files and tells its layout."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, IncompleteError, join_first_few, suppress_bad_input
from ckptflow.base.threads import map_on_threads
from ckptflow.containers import WEIGHT_SUFFIXES, distributed
from ckptflow.containers.base import reject_other_formats
from ckptflow.containers.state_dict import read_state_dict, strip_wrappers
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import Layout
from ckptflow.layouts.checkpoint import MANIFEST
from ckptflow.layouts.hf.adapter import LoraAdapter, list_adapter_configs, named_base
from ckptflow.layouts.hf.sharded import Sharded, Zero
from ckptflow.layouts.megatron.folders import list_weight_folders
from ckptflow.source.roles import is_ignored
from ckptflow.source.settings import Source
from ckptflow.source.surroundings import Surroundings, find_surroundings
from ckptflow.source.tensor_files import is_training_state
from ckptflow.storage import Place, Stamp, existing_place, user_place
from ckptflow.storage.files import reject_placeholder, stamps
from ckptflow.storage.remote import REQUESTS_AT_ONCE
from ckptflow.stores import readiness, runs
from ckptflow.stores.zero.folders import is_zero_model_file

Globs = Sequence[str]
# With fp32 master weights and Adam's state, shards are 7 times the size of the 16-bit model.
_MAX_SHARDS_TO_MODEL_RATIO = 16
_STAND_FOR_THEIR_FOLDER = ("config.json", distributed.INDEX)


class SourceFiles(Struct, frozen=True):
    """Every file that loading may open. While this stays the same, so does what is loaded."""

    path: str
    layout: str
    root: str
    weights: dict[str, Stamp]
    notes: list[str]
    surroundings: Surroundings = Surroundings()
    others: dict[str, Stamp] = {}  # configs and tokenizer files
    state_dict: str | None = None

    @property
    def reader(self) -> Layout:
        """The layout, set to read the state dict that the user chose."""
        return LAYOUTS[self.layout].choosing(self.state_dict)


class _Found(NamedTuple):
    layout: Layout
    files: list[Place]
    notes: list[str]


class Locator:
    """Finds a source's files, and remembers them. One conversion has one locator."""

    def __init__(self) -> None:
        self._weights: dict[tuple[object, ...], SourceFiles] = {}
        self._files: dict[tuple[object, ...], SourceFiles] = {}

    def find_weights(self, source: Source) -> SourceFiles:
        """Return the source's layout and weight files."""
        key = _weights_key(source)
        if key not in self._weights:
            self._weights[key] = locate_weights(source)
        return self._weights[key]

    def find_files(self, source: Source) -> SourceFiles:
        """Return the weight files, with the configs and tokenizer files that go with them."""
        located, source = self.find_weights(source), self.with_default_base(source)
        key = (*_weights_key(source), source.base, source.tokenizer, source.hub, source.quantize)
        if key not in self._files:
            self._files[key] = _add_other_files(located, source)
        return self._files[key]

    def with_default_base(self, source: Source) -> Source:
        """Return the source, with the base that an adapter's config names if none was given."""
        if source.base or (source.path.startswith("hf://") and not source.hub):
            return source
        with (
            suppress_bad_input(),
            suppress(FileNotFoundError, PermissionError),
        ):  # loading the source reports the error
            located = self.find_weights(source)
            if located.layout == LoraAdapter.name:
                return replace(source, base=named_base(Place(located.root)))
        return source


def _weights_key(source: Source) -> tuple[object, ...]:
    path = str(user_place(source.path).resolve())
    return path, source.layout, tuple(source.ignore), source.state_dict


def locate(source: Source) -> SourceFiles:
    return Locator().find_files(source)


def _add_other_files(located: SourceFiles, source: Source) -> SourceFiles:
    """Return ``located`` with the source's configs, tokenizer and base, and those files' stamps.

    A stamp records a file's state, so that a later change to the file is noticed.
    """
    layout, weights = LAYOUTS[located.layout], list(map(Place, located.weights))
    root, path = Place(located.root), Place(located.path)
    # Unused files in the first folder are reported as not copied. In the second, every file is
    # checked for tensors that were not read.
    not_copied_folder = listed_folder = root
    if path in root.parents:  # if path is a training run, only the step that is read counts
        listed_folder = _find_step_between(root, path)
        not_copied_folder = list_weight_folders(listed_folder)[0]
    elif root in path.parents and runs.iteration_of(path) is not None:
        listed_folder = path
    surroundings = find_surroundings(
        layout, weights, root, not_copied_folder, listed_folder, source
    )
    others = list(map(Place, [*surroundings.configs, *surroundings.extra_files.values()]))
    unread = map(Place, surroundings.listing.unread.values())
    others += (file for file in unread if file.is_local and file.is_file())
    if layout.group == "hf":  # it may be an adapter, which is read with its config and its base
        others += (file for file in list_adapter_configs(root, weights[0]) if file.is_file())
    if layout.group == "hf" or source.quantize == "base":
        with suppress_bad_input():
            others += map(Place, locate_base(source, located.path).weights)
    other_stamps = stamps(file for file in others if file.name != MANIFEST)
    return replace(located, surroundings=surroundings, others=other_stamps)


def locate_base(source: Source, path: str) -> SourceFiles:
    """Return the weights that an adapter is merged into."""
    if not source.base:
        raise CkptflowError(
            f"{path} holds a LoRA adapter. Set source.base to the model that it was trained from."
        )
    return locate_weights(Source(path=source.base))


def _find_step_between(root: Place, path: Place) -> Place:
    """Return the step's folder on the way down from ``path`` to ``root``, or else ``path``."""
    below = path / root.relative_to(path).parts[0]
    return path if runs.step_of(below) is None else below


def locate_weights(source: Source) -> SourceFiles:
    """Find the layout and the weight files at source.path."""
    path = existing_place(source.path, "source.path")
    if path.is_file() and (
        path.name.endswith(".index.json") or path.name in _STAND_FOR_THEIR_FOLDER
    ):
        path = path.parent
    layouts_in_group = [
        layout for layout in LAYOUTS.values() if source.layout in ("auto", layout.group)
    ]
    layouts = layouts_in_group or [LAYOUTS[source.layout]]
    if path.is_dir():
        place, found = _search_folder(path, layouts, source)
    else:
        place, found = path, _identify_file(path, layouts, source)
    map_on_threads(_require_weights, found.files, REQUESTS_AT_ONCE if path.is_remote else 1)
    root = found.layout.root(place)
    located = SourceFiles(str(path), found.layout.name, str(root), stamps(found.files), found.notes)
    return replace(located, state_dict=source.state_dict)


def _require_weights(file: Place) -> None:
    """Raise an error if the file is a placeholder, such as a Git LFS pointer, or another format."""
    # A rank with nothing to save leaves its file empty.
    is_empty_shard = file.suffix == ".distcp" and file.is_file() and not file.size()
    if not is_empty_shard:
        reject_other_formats(file, reject_placeholder(file))


def _search_folder(folder: Place, layouts: list[Layout], source: Source) -> tuple[Place, _Found]:
    """Find weights in a folder, in a trainer's subfolder, or in the last step of a run."""
    places = list_weight_folders(folder)
    # Where a trainer saved consolidated weights beside its shards, prefer the consolidated ones.
    unsharded = [layout for layout in layouts if not isinstance(layout, Sharded)]
    place = places[0]
    if len(places) > 1:
        for candidate in places:
            if any(layout.find(candidate) for layout in unsharded):
                place = candidate
                break
    if found := _identify_folder(place, layouts, source):
        return place, found
    if not _list_top_level_weight_files(places[0], source.ignore) and (
        step := readiness.last_step(places[0])
    ):
        place, found = _search_folder(step, layouts, source)
        return place, found._replace(
            notes=[f"Took the run's latest step, {step.name}.", *found.notes]
        )
    raise _no_checkpoint_error(places[0], layouts)


def _list_top_level_weight_files(folder: Place, ignore: Globs) -> list[Place]:
    """Return the files directly in a folder that may be weights, going by their names."""
    return [
        path
        for path in folder.iterdir()
        if path.suffix in WEIGHT_SUFFIXES
        and not path.is_dir()
        and not path.name.startswith(".")
        and not is_training_state(path.name)
        and not is_ignored(path.name, ignore)
    ]


def _find_unless_ignored(layout: Layout, folder: Place, ignore: Globs) -> list[Place]:
    """Return a layout's weight files, unless source.ignore leaves them all out."""
    files = layout.find(folder)
    names = [path.relative_to(folder).as_posix() for path in files if folder in path.parents]
    ignored = [name for name in names if is_ignored(name, ignore)]
    if ignored and len(ignored) < len(files):
        raise CkptflowError(
            f"source.ignore matches {join_first_few(ignored)}, which is a part of the weights in "
            f"{folder}. Make the pattern narrower."
        )
    return [] if ignored else files


def _identify_folder(folder: Place, layouts: list[Layout], source: Source) -> _Found | None:
    """Return the weights of the first layout that the folder has, or else its only weight file."""
    top_level = _list_top_level_weight_files(folder, source.ignore)
    for layout in layouts:
        if files := _find_unless_ignored(layout, folder, source.ignore):
            unused = [path for path in top_level if path not in files]
            shards_not_asked_for = isinstance(layout, Sharded) and len(layouts) > 1
            if shards_not_asked_for and unused == top_level and _is_a_whole_model(top_level, files):
                note = f"Took {top_level[0].name}, and not the shards beside it."
                return _identify_file(top_level[0], layouts, source)._replace(notes=[note])
            taken = join_first_few((str(path.relative_to(folder)) for path in files), 2)
            not_taken = join_first_few((path.name for path in unused), 2)
            note = f"Took the {layout.name} weights ({taken}), and not {not_taken}."
            return _Found(layout, files, [note] if unused else [])
    return _identify_file(top_level[0], layouts, source) if len(top_level) == 1 else None


def _is_a_whole_model(other_files: list[Place], shards: list[Place]) -> bool:
    """Return whether the only file beside some shards is what they were merged into."""
    if len(other_files) != 1 or other_files[0].name.startswith("adapter_"):
        return False
    if other_files[0].size() * _MAX_SHARDS_TO_MODEL_RATIO < sum(shard.size() for shard in shards):
        return False  # too small for the model, so a projector or a head
    with suppress_bad_input():
        return any(key.endswith("weight") for key in read_state_dict(other_files[0], []))
    return False


def _no_checkpoint_error(folder: Place, layouts: list[Layout]) -> CkptflowError:
    names = sorted(path.name for path in folder.iterdir())
    kinds = "known" if len(layouts) == len(LAYOUTS) else layouts[0].group
    return IncompleteError(
        f"{folder} holds no checkpoint in a {kinds} layout; it has "
        f"{join_first_few(names, 6) or 'nothing'}. Set source.path to the folder or the file with "
        "the weights."
    )


def _identify_file(file: Place, layouts: list[Layout], source: Source) -> _Found:
    """Tell the layout of one file by its name and its neighbours, or else by its keys."""
    for layout in layouts:
        with suppress_bad_input():  # other weights in the folder may be broken
            if isinstance(layout, Zero) and is_zero_model_file(file):
                return _Found(layout, [file], [])
            if not isinstance(layout, Sharded) and layout.owns(file):
                return _Found(layout, [file], [])
    tensors = read_state_dict(file, [], source.state_dict or "")
    keys = strip_wrappers(tensors, file, is_supported=False).keys()
    keys_without_ddp = {key.replace("module.", "") for key in keys}
    # Hugging Face takes any state dict, so it is asked last.
    for layout in sorted(layouts, key=lambda each: each.group == "hf"):
        if layout.recognizes(keys_without_ddp):
            return _Found(layout, [file], [])
    raise CkptflowError(
        f"{file} is not in the {layouts[0].group} layout: it holds {join_first_few(keys, 3)}. "
        "Leave source at auto."
    )
