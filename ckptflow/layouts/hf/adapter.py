"""A folder that peft saved. It is only read, and then merged into its base."""

import re
from collections.abc import Collection

from ckptflow.layouts.base import existing
from ckptflow.layouts.hf import CONFIG, HuggingFace
from ckptflow.storage import Place
from ckptflow.storage.files import optional_json

ADAPTER_CONFIG = "adapter_config.json"
_VERL_FOLDER, _VERL_CONFIG = "lora_adapter", "lora_train_meta.json"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class LoraAdapter(HuggingFace):
    name = "lora"
    architectures = ()  # type: ignore[assignment]

    @property
    def allowed_settings(self) -> frozenset[str]:
        return frozenset()

    def find(self, folder: Place) -> list[Place]:
        return existing(folder, *WEIGHTS)

    def recognizes(self, keys: Collection[str]) -> bool:
        return False

    def markers(self, files: list[Place]) -> list[Place]:
        return [files[0].parent / ADAPTER_CONFIG]


def list_adapter_configs(root: Place, weights: Place) -> list[Place]:
    """Return the possible paths of an adapter's config, including verl's and Trainer's."""
    folders = (weights.parent, root, root / _VERL_FOLDER, root.parent, root.parent / _VERL_FOLDER)
    return [folder / name for folder in folders for name in (ADAPTER_CONFIG, _VERL_CONFIG)]


def named_base(root: Place) -> str | None:
    """Return the local path or hf:// address of the base model that the adapter's config names."""
    config = optional_json(root / ADAPTER_CONFIG) or {}
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str) or not name.isprintable() or ":/" in name or not name:
        return None
    # A relative path is from wherever training was started, which is often above the adapter.
    for start in (Place(), *root.parents):
        if (start / name / CONFIG).is_file():
            return str((start / name).resolve())
    if not _HUB_ID.fullmatch(name):
        return None
    return f"hf://{name}@{revision}" if isinstance(revision, str) else f"hf://{name}"
