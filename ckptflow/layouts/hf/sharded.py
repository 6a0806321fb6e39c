"""Read-only layouts for a trainer's shards of a model with Hugging Face's tensor names."""

import re
from collections.abc import Collection
from typing import Any, ClassVar

from ckptflow.base.errors import CkptflowError, IncompleteError
from ckptflow.containers.state_dict import strip_wrappers
from ckptflow.families import Unsupported
from ckptflow.layouts.base import Companions, ParsedFiles
from ckptflow.layouts.hf import CONFIG, HuggingFace, Rewrite, no_rewrite, torchtitan
from ckptflow.layouts.megatron.folders import iteration_folder
from ckptflow.model.config import get_typed
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.stores import dcp, rank_files, runs, sharded_safetensors, zero
from ckptflow.stores.base import COPY_AGAIN, Store
from ckptflow.tensors.recipes import Tensor

Tensors = dict[str, Tensor]
_DECODER_EMBEDDING = re.compile(
    r"(model\.(language_model\.)?embed_tokens|transformer\.wte|gpt_neox\.embed_in)\.weight"
)
_HIDDEN_SIZE_KEYS = ("hidden_size", "n_embd", "d_model")
_LAYER = re.compile(r"layers\.(\d+)\.")


class _JoinedTensors(HuggingFace):
    """Reads tensors that are already joined as it would those of a Hugging Face folder."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def saved_tensors(self, files: list[Place], root: Place, notes: list[str]) -> Tensors:
        return self._tensors


class Sharded(HuggingFace):
    architectures = ()  # type: ignore[assignment]
    store: ClassVar[Store]
    can_choose_state_dict = False

    @property
    def allowed_settings(self) -> frozenset[str]:
        return frozenset()

    def find(self, folder: Place) -> list[Place]:
        return self.store.find(folder)

    def recognizes(self, keys: Collection[str]) -> bool:
        return False

    def root(self, path: Place) -> Place:
        return self.store.root(path if path.is_dir() else path.parent)

    def markers(self, files: list[Place]) -> list[Place]:
        return [self.store.root(files[0].parent) / CONFIG, *self.store.markers(files)]

    def companions(self, files: list[Place], root: Place) -> Companions:
        """Return where else the tokenizer and config may be, such as the run's folder."""
        is_step_without_config = runs.step_of(root) is not None and not (root / CONFIG).exists()
        return Companions(
            tokenizers=(root / "huggingface",),
            bases=(root.parent,) if is_step_without_config else (),
        )

    def saved_tensors(self, files: list[Place], root: Place, notes: list[str]) -> Tensors:
        return self.store.read(files, notes)

    def read_as(
        self,
        config: dict[str, Any],
        files: list[Place],
        root: Place,
        known: Settings,
        unsupported_reason: str = "",
        rewrite: Rewrite = no_rewrite,
    ) -> ParsedFiles:
        """Join the trainer's shards, and read them as a Hugging Face model with this config.

        ``unsupported_reason``, if not empty, is the reason to read plain tensors under their own
        keys. ``known`` has the settings from outside the weight files: the user's, the base model's
        and ckptflow.json's.
        """
        notes: list[str] = []
        tensors = self.saved_tensors(files, root, notes)
        tensors, known = self.prepare_tensors(tensors, config, files, known, notes)
        names = strip_wrappers(tensors, root, is_supported=False)
        is_a_decoder = any(map(_DECODER_EMBEDDING.fullmatch, names))
        if is_a_decoder and not (config or known.get("model_type") or unsupported_reason):
            raise CkptflowError(
                f"{root} has no {CONFIG}, so nothing says what its weights compute. Set "
                "source.base to the model that it was trained from, or choose a preset with "
                "model=NAME."
            )
        parsed = _JoinedTensors(tensors).read_as(
            config, files, root, known, unsupported_reason, rewrite
        )
        parsed.notes += notes
        return parsed

    def prepare_tensors(
        self,
        tensors: Tensors,
        config: dict[str, Any],
        files: list[Place],
        known: Settings,
        notes: list[str],
    ) -> tuple[Tensors, Settings]:
        """Return the joined tensors and settings, after checks and renames that need a config."""
        return tensors, known


class Dcp(Sharded):
    name = "dcp"
    store = dcp.Dcp()
    can_choose_state_dict = True

    def saved_tensors(self, files: list[Place], root: Place, notes: list[str]) -> Tensors:
        return dcp.Dcp(self.state_dict).read(files, notes)

    def find(self, folder: Place) -> list[Place]:
        return self.store.find(iteration_folder(folder) if any(folder.glob("iter_*")) else folder)

    def prepare_tensors(
        self,
        tensors: Tensors,
        config: dict[str, Any],
        files: list[Place],
        known: Settings,
        notes: list[str],
    ) -> tuple[Tensors, Settings]:
        """Rename torchtitan's tensors to Hugging Face's, and refuse Megatron's.

        ``known`` has the settings from the user and the base model. It is returned with any that
        the renaming found.
        """
        folder = files[0].parent
        if any(".self_attention.linear_" in key for key in tensors):
            raise CkptflowError(
                f"{folder} has Megatron's names, but neither those of fsdp_dtensor nor the "
                "metadata.json of torch_dist. If it had that file, copy it too."
            )
        bare_tensors = strip_wrappers(tensors, folder, is_supported=False)
        if torchtitan.has_torchtitan_names(bare_tensors):
            return torchtitan.convert_to_hugging_face(
                bare_tensors, config, known, str(folder), notes
            )
        return tensors, known  # with their prefixes, which the family's reader strips by its rules


class ShardedSafetensors(Sharded):
    name = "sharded_safetensors"
    store = sharded_safetensors.ShardedSafetensors()

    def prepare_tensors(
        self,
        tensors: Tensors,
        config: dict[str, Any],
        files: list[Place],
        known: Settings,
        notes: list[str],
    ) -> tuple[Tensors, Settings]:
        _require_last_ranks(tensors, known | config, files)
        return tensors, known

    def read_as(
        self,
        config: dict[str, Any],
        files: list[Place],
        root: Place,
        known: Settings,
        unsupported_reason: str = "",
        rewrite: Rewrite = no_rewrite,
    ) -> ParsedFiles:
        parsed = super().read_as(config, files, root, known, unsupported_reason, rewrite)
        # An unsupported architecture has no list of tensors that would show a missing file.
        if parsed.architecture_class is Unsupported:
            sharded_safetensors.require_every_file(files)
        return parsed


def _require_last_ranks(tensors: Tensors, config: dict[str, Any], files: list[Place]) -> None:
    """Check the tensors against the config's sizes, to detect missing last ranks.

    Without its last ranks a checkpoint looks like a whole, smaller model.
    """
    folder, ranks = files[0].parent, sharded_safetensors.count_ranks(files)
    text_config = get_typed(config, "text_config", dict, CONFIG)
    sizes = {key: size for key, size in (config | text_config).items() if type(size) is int}
    hidden_size = next((sizes[key] for key in _HIDDEN_SIZE_KEYS if key in sizes), None)
    if hidden_size is None:
        raise CkptflowError(
            f"Nothing in {folder} says whether there were more ranks than its {ranks}. Set "
            f"source.base to a model whose {CONFIG} has a hidden_size, which will show it."
        )
    shapes = {tensor.shape for tensor in tensors.values()}
    most_rows = max((shape[0] for shape in shapes if shape), default=0)
    layers = {match[1] for match in map(_LAYER.search, tensors) if match}
    too_few_layers = 0 < len(layers) < sizes.get("num_hidden_layers", 0)
    if (hidden_size,) not in shapes or most_rows < sizes.get("vocab_size", 0) or too_few_layers:
        raise IncompleteError(
            f"{folder} holds less than its config describes, so shard-{ranks + 1:05d}-* is "
            f"missing, or the config is another model's. {COPY_AGAIN}"
        )


class RankFiles(Sharded):
    name = "fsdp_ranks"
    store = rank_files.RankFiles()


class Zero(Sharded):
    name = "zero"
    store = zero.Zero()
