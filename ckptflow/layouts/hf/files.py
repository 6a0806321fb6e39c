"""Finds and reads the weight files of a Hugging Face folder."""

from collections.abc import Collection

from ckptflow.base.errors import IncompleteError
from ckptflow.layouts.base import Layout, existing
from ckptflow.layouts.hf import shards
from ckptflow.layouts.megatron.folders import TRACKER
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Tensor


class HfFiles(Layout):
    stem, suffix, container = "model", ".safetensors", "safetensors"
    can_choose_state_dict = True

    @property
    def index_name(self) -> str:
        return f"{self.stem}{self.suffix}.index.json"

    def find(self, folder: Place) -> list[Place]:
        # The same order as transformers, so that we convert the weights that it would load.
        if single := existing(folder, self.stem + self.suffix):
            return single
        has_shards = any(folder.glob(f"{self.stem}-*-of-*{self.suffix}"))
        # A Megatron folder: Pai-Megatron-Patch copies in the base model's .json files, index too.
        if existing(folder, TRACKER) and not has_shards:
            return []
        if existing(folder, self.index_name):
            return shards.listed_files(folder / self.index_name)
        if has_shards:
            raise IncompleteError(f"{folder} has shards but no {self.index_name}. Download it too.")
        return []

    def recognizes(self, keys: Collection[str]) -> bool:
        return True

    def saved_tensors(self, files: list[Place], root: Place, notes: list[str]) -> dict[str, Tensor]:
        return dict(shards.read(files, root / self.index_name, notes, self.state_dict))
