"""What a layout must define, and the checks that all layouts share."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from msgspec import Struct, field
from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, IncompleteError, join_first_few
from ckptflow.containers.base import FileSpec, Item
from ckptflow.families.vision_family import VisionFamily
from ckptflow.layouts.checkpoint import (
    Description,
    ExtraFile,
    Options,
    Replica,
    RotaryOrder,
    StoredTensors,
    UnknownSetting,
)
from ckptflow.layouts.table import Entry, expand, place_in_one_file
from ckptflow.model.architecture import Architecture
from ckptflow.model.block import Block
from ckptflow.model.rule import Rules, Table
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Tensor, interned

OUTPUT = "{output}"  # stands for the output folder, whose path no checksummed file may hold
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

Items = list[tuple[Entry, Item]]
WeightFile = tuple[FileSpec, list[Entry]]  # an entry for each item


class PaddedVocabulary(NamedTuple):
    """Embedding rows of which the last may be padding."""

    rows: int
    matrices: list[Tensor]  # the embedding and the head, whole
    multiples: list[int]  # what the trainer may have padded to a multiple of
    recorded_size: int | None  # without the padding, according to the checkpoint
    is_size_reliable: bool  # or else it may be from before tokens were added
    usually_unpadded: bool  # the trainer keeps Hugging Face's number of rows


class Companions(NamedTuple):
    """What a checkpoint keeps or names outside its root folder, the best first."""

    configs: tuple[Place, ...] = ()
    tokenizers: tuple[Place, ...] = ()
    bases: tuple[Place, ...] = ()  # folders that may have the model's config.json


class ParsedFiles(Struct, kw_only=True):
    """What a layout's own files say."""

    architecture_class: type[Architecture]
    stored: StoredTensors
    measured: Settings = {}  # from the tensors' shapes
    settings: Settings = {}  # from the config
    config: str = "the files"  # the config's name
    implied: Settings = {}  # what the format or its loader takes, where the config is silent
    defaults: Settings = {}  # fair guesses at settings that the files lack
    placeholders: Settings = {}  # as from ``Architecture.placeholders_for``
    assumptions_by_setting: dict[str, str] = {}  # as from ``Architecture.assumptions_about``
    # A warning for each setting that the files may record wrongly. source.override silences it.
    doubtful_settings: dict[str, str] = {}
    unknown_settings: list[UnknownSetting] = []
    vocabulary: PaddedVocabulary | None = None
    options: Options = field(default_factory=Options)
    hf_config: dict[str, Any] = {}  # the keys of config.json that are no settings
    whole_config: dict[str, Any] = {}  # config.json with every key, for a supported architecture
    multimodal_config: dict[str, Any] = {}  # the same, around a vision-language model's text config
    # The ranks and keys of each component that source.skip can name.
    components: dict[str, list[tuple[str, str]]] = {}
    renamed: bool = False  # this and the next are as in ``Checkpoint``
    replicas: list[Replica] = []
    decoded_keys: list[str] = []  # the tensors in ``stored`` that the file has quantised
    extras: bytes = b""
    unsupported_reason: str = ""
    notes: list[str] = []


class Package(Struct):
    """The files of a checkpoint to be written."""

    weights: list[WeightFile]
    small_files: dict[str, bytes] = {}
    warnings: list[str] = []
    notes: list[str] = []
    launch_flags: list[str] = []
    config_changes: list[str] = []


class Layout:
    name: ClassVar[str]
    group: ClassVar[str]  # the value of ``source=`` that covers it
    architectures: ClassVar[tuple[type[Architecture], ...]]  # that it can be written with
    option_names: ClassVar[tuple[str, ...]] = ()  # the options that a user may set
    rotary: ClassVar[RotaryOrder] = "halves"
    latent_norm_eps: ClassVar[float | None] = None  # if its loader has one of its own for these
    default_dtype: ClassVar[str] = "keep"
    quantize_choices: ClassVar[tuple[str, ...]] = ()  # for target.quantize
    can_choose_state_dict: ClassVar[bool] = False
    state_dict = ""  # the entry of the files to read, if the user chose one
    launch_label: ClassVar[str] = "Launch with"
    # The settings that its files store, as ``name`` or ``name=value``, and those that only
    # ckptflow.json keeps. A model with any other setting that is not neutral is refused.
    supported_settings: ClassVar[frozenset[str]] = frozenset()
    sidecar_settings: ClassVar[frozenset[str]] = frozenset()
    # The blocks that its loader has for a decoder's layers. With None, each block's mapping says.
    layer_blocks: ClassVar[tuple[type[Block], ...] | None] = ()

    @property
    def allowed_settings(self) -> frozenset[str]:
        """Return the settings that a model may have in this layout: ``name`` or ``name=value``."""
        # A bare name from sidecar_settings must not widen a ``name=value`` to every value.
        supported_names = {setting.partition("=")[0] for setting in self.supported_settings}
        return self.supported_settings | (self.sidecar_settings - supported_names)

    def table(self, arch: Any, options: Options) -> Table:
        """Return, for each stored key's template, the rule that says which weights it has."""
        raise NotImplementedError

    def rules(self, arch: Any, options: Options) -> Rules:
        return list(self.table(arch, options).items())

    def entries(self, arch: Any, options: Options) -> Iterable[Entry]:
        """Return the rank file, key, shape and contents of every tensor that is stored."""
        return expand(self.rules(arch, options), arch, options, place_in_one_file)

    def entries_to_write(self, arch: Any, options: Options) -> Iterable[Entry]:
        """Return the entries of an output, if ``read`` gives their tensors other keys."""
        return self.entries(arch, options)

    def build_key_renamer(self, arch: Any, options: Options) -> Callable[[str], str]:
        """Return the function that gives an entry's key as ``package`` puts it in its file."""
        return lambda key: key

    def rotary_order(self, arch: Any) -> RotaryOrder:
        return self.rotary

    def stores_ties(self, options: Options) -> bool:
        """Return whether a tied weight is written a second time, under its own name."""
        return True

    def omitted(self, description: Description) -> Collection[str]:
        """Return the names of the tied weights that are not written, as the loader ties them."""
        return () if self.stores_ties(description.options) else description.arch.ties()

    # Reading

    def choosing(self, state_dict: str | None) -> Self:
        """Return a reader of this layout that takes that entry of the files, such as "ema"."""
        if not state_dict:
            return self
        if not self.can_choose_state_dict:
            raise CkptflowError(
                f"source.state_dict cannot choose among the entries of the {self.name} layout. "
                "Leave it out, or save that state dict by itself."
            )
        reader = copy.copy(self)
        reader.state_dict = state_dict
        return reader

    def find(self, folder: Place) -> list[Place]:
        """Return this layout's weight files in a folder, or [] if it is in another layout."""
        raise NotImplementedError

    def owns(self, file: Place) -> bool:
        """Return whether a file that the user named is in this layout, judging by file names."""
        return self.find(file.parent) == [file]

    def recognizes(self, keys: Collection[str]) -> bool:
        """Return whether a lone file with these keys is in this layout."""
        return False

    def root(self, path: Place) -> Place:
        """Return the folder with the config and tokenizer files of a source path."""
        return path if path.is_dir() else path.parent

    def markers(self, files: list[Place]) -> list[Place]:
        """Return the format's other files, so that they are not reported as not copied."""
        return []

    def companions(self, files: list[Place], root: Place) -> Companions:
        """Return where else to look for the checkpoint's configs, tokenizer and base model."""
        return Companions()

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        """Parse the weight files' headers and the config in ``root``.

        ``known`` has the settings from outside the weight files: the user's, the base model's and
        ckptflow.json's. The caller merges them into the result.
        """
        raise NotImplementedError

    def saved_tensors(self, files: list[Place], root: Place, notes: list[str]) -> dict[str, Tensor]:
        """Return the tensors as the files have them. Only a layout that quantises needs this."""
        raise NotImplementedError

    def recognizes_vision_encoder(
        self, family: VisionFamily, options: Options, keys: Iterable[str]
    ) -> bool:
        """Return whether these keys are in a form that this layout has for such an encoder."""
        return True

    # Writing

    def list_option_names(self, stack: str | None) -> tuple[str, ...]:
        """Return the options that a user may set, with or without ``target.stack``."""
        return self.option_names

    def stack_problem(self, arch: Any, stack: str) -> str | None:
        """Return why a training stack could not run this model, or None if it could."""
        return None

    def select_components(self, arch: Architecture) -> Architecture:
        """Return the architecture without the components that this layout has no place for."""
        return arch

    def unsupported_values(self, arch: Any) -> Iterable[str]:
        """Describe each value that this layout cannot store, of settings that it supports."""
        return ()

    def supported_extra_files(self, files: dict[str, ExtraFile]) -> dict[str, ExtraFile]:
        """Return the tokenizer and config files that this layout's loader can use."""
        return files

    def optional_settings(self, options: Options) -> frozenset[str]:
        """Return the settings that need not be known to write this layout."""
        return frozenset()

    def tp_problem(self, arch: Any, options: Options) -> str | None:
        """Return why ``options.tp`` cannot split this model, or None if it can."""
        return find_undivided(arch.tp_dimensions(), options.tp)

    def ep_problem(self, arch: Any, options: Options) -> str | None:
        """Return why ``options.ep`` cannot split this model's experts, or None if it can."""
        experts = getattr(arch, "num_experts", 0)
        if options.ep == 1 or (experts and experts % options.ep == 0):
            return None
        return f"does not divide the {experts} experts"

    def complete_options(self, arch: Any, options: Options) -> Options:
        """Return a target's options with the derived ones filled in."""
        return options

    def package(self, description: Description, options: Options, items: Items) -> Package:
        """Plan the output's files, given each stored tensor's entry, dtype and shape."""
        raise NotImplementedError


def find_undivided(counts: Mapping[str, int], tp: int) -> str | None:
    """Describe the first size that TP does not divide."""
    for what, count in counts.items():
        if count % tp:
            return f"does not divide the {count} {what}"
    return None


def one_file(name: str, container: str, items: Items, **more: Any) -> WeightFile:
    """Plan one weight file in the format ``container``. ``more`` has other FileSpec fields."""
    file_items = [item for _, item in items]
    entries = [entry for entry, _ in items]
    return FileSpec(name, container, file_items, **more), entries


def by_file(items: Items) -> dict[str, Items]:
    """Group the items by rank file, with keys nested at each slash."""
    files: dict[str, Items] = {}
    for entry, item in items:
        nested = interned(replace(item, key=tuple(entry.key.split("/"))))
        files.setdefault(entry.rank, []).append((entry, nested))
    return dict(sorted(files.items()))


def existing(folder: Place, *names: str) -> list[Place]:
    """Return ``[path]`` for the first name that exists, even as a broken link, or else []."""
    for name in names:
        path = folder / name
        if path.exists():
            return [path]
    return []


def numbered(folder: Place, name: str) -> list[Place]:
    """Return the files ``name.format(0)``, ``name.format(1)``..., which must have no gap."""
    before, after = re.split(r"{.*}", name)
    pattern = re.compile(re.escape(before) + r"(\d{1,4})" + re.escape(after))
    matches = (pattern.fullmatch(path.name) for path in folder.iterdir())
    last_rank = max((int(match[1]) for match in matches if match), default=-1)
    paths = [folder / name.format(rank) for rank in range(last_rank + 1)]
    require_files(folder, paths)
    return paths


def require_files(folder: Place, paths: Iterable[Place]) -> None:
    if missing := [str(p.relative_to(folder)) for p in paths if not p.exists()]:
        raise IncompleteError(
            f"{folder} is incomplete: {join_first_few(missing)} is missing. Download or copy it "
            "again."
        )


def require_ranks(files: list[Place], expected: int) -> None:
    """Raise an error unless there are as many rank files as their shapes call for."""
    if expected != len(files):
        raise IncompleteError(
            f"{files[0]} is one of {expected} shards, but {len(files)} were found. Set source.path "
            "to the folder, and if a shard is missing there, download or copy it again."
        )


def main_dtype(items: Items) -> str:
    """Return the dtype of most of the bytes."""
    sizes: dict[str, int] = {}
    for _, item in items:
        sizes[item.dtype] = sizes.get(item.dtype, 0) + item.nbytes
    return max(sizes, key=lambda dtype: sizes[dtype])
