"""Groups an adapter's tensors by module, and finds those modules in the base model."""

import re
from collections import defaultdict
from typing import NamedTuple

from ckptflow.base.errors import CkptflowError
from ckptflow.tensors.recipes import Tensor

Tensors = dict[str, Tensor]
HEAD = "lm_head.weight"
EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "embed_in.weight")
_WRAPPER = "base_model.model."
# In a live model's state dict, the adapter's name follows each part's.
_LORA_TENSOR = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(\.(?!weight$|bias$)[^.]+)?(\.weight|(?P<bias>\.bias))?"
)
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.[^.]+)?(?=\.)")
_PEFT_WRAPPER_LEVEL = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module)(?=\.)")
_OUTER_LEVELS = re.compile(r"^((model|transformer|gpt_neox|language_model|thinker)\.)+")
# CLIP's and SigLIP's encoders had this level inside until early in transformers 5.
_INNER_LEVEL = re.compile(r"\.(vision_model|text_model)(?=\.(encoder|embeddings|head|\w+norm)\.)")


class Adapter(NamedTuple):
    updates: dict[str, Tensors]  # each module's LoRA tensors, under names such as lora_A
    whole: Tensors  # full tensors, under the names that they have in a model without peft
    includes_base: bool  # the file also has the base weight of every module with a LoRA
    lacking: list[str]  # modules that peft wrapped, but whose trained tensors are missing


def is_adapter(tensors: Tensors) -> bool:
    return any(".lora_" in key and _LORA_TENSOR.fullmatch(key) for key in tensors)


def parse_adapter(tensors: Tensors, where: str) -> Adapter:
    """Sort an adapter's tensors into LoRA updates and full tensors, such as modules_to_save."""
    updates: dict[str, Tensors] = defaultdict(dict)
    originals: Tensors = {}
    frozen: Tensors = {}
    trained: Tensors = {}
    for stored_key, tensor in tensors.items():
        key = stored_key.removeprefix(_WRAPPER)
        if match := _LORA_TENSOR.fullmatch(key):
            destination, name = updates[match["module"]], match["part"] + (match["bias"] or "")
        elif _TRAINED_COPY.search(key):
            destination, name = trained, _TRAINED_COPY.sub("", key)
        elif ".original_module." in key:  # saved beside its trained copy, if the vocabulary grew
            destination, name = originals, _PEFT_WRAPPER_LEVEL.sub("", key)
        else:
            destination, name = frozen, _PEFT_WRAPPER_LEVEL.sub("", key)
        if destination.setdefault(name, tensor) is not tensor:
            raise CkptflowError(f"{where} holds several adapters ({stored_key}). Save one alone.")
    modules_with_weights = {name.rpartition(".")[0] for name in frozen if not name.endswith("bias")}
    # The pattern needs a dot after the level that it removes, so one is added and cut off again.
    includes_base = all(
        _PEFT_WRAPPER_LEVEL.sub("", f"{module}.")[:-1] in modules_with_weights for module in updates
    )
    wrapped = {module for key in tensors for module in _list_wrappers(key.removeprefix(_WRAPPER))}
    without_update = wrapped - updates.keys()
    without_trained_copy = originals.keys() - trained.keys() - frozen.keys()
    lacking = sorted(without_update | without_trained_copy)
    return Adapter(dict(updates), originals | frozen | trained, includes_base, lacking)


def _list_wrappers(key: str) -> list[str]:
    """Return the names of peft's LoRA layers around a tensor: one per ".base_layer" in its key.

    Fused experts are wrapped once for each adapted parameter.
    """
    if ".token_adapter." in key:
        return []
    return [key[: match.start()] for match in re.finditer(r"\.base_layer(?=\.)", key)]


def normalise_key(key: str) -> str:
    """Return the key without the levels that differ between a loaded model and its files.

    transformers adds or renames some levels as it loads a model. For example,
    "model.language_model.norm.weight" and "model.norm.weight" both give "norm.weight".
    """
    key = _INNER_LEVEL.sub("", _OUTER_LEVELS.sub("", key)).replace(".block_sparse_moe.", ".mlp.")
    return HEAD if key == "embed_out.weight" else key


class BaseKeys:
    """Finds the base model's key for a name that a tensor had in training."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._by_normalised_key: dict[str, list[str]] = defaultdict(list)
        for key in tensors:
            self._by_normalised_key[normalise_key(key)].append(key)

    def find(self, *names: str) -> str | None:
        """Return the base's key for the first of these names that it has, or None."""
        for name in names:
            if name in self._tensors:
                return name
            candidates = self._by_normalised_key.get(normalise_key(name), [])
            if len(candidates) == 1:
                return candidates[0]
        return None

    def refuse_repeated_modules(self, adapter: Adapter) -> None:
        """Refuse an adapter with one module under two names, which would be merged twice."""
        module_by_key: dict[str, str] = {}
        for module in adapter.updates:
            key = self.find(f"{module}.weight") or normalise_key(module)
            other = module_by_key.setdefault(key, module)
            if other != module:
                raise CkptflowError(
                    f"The adapter has both {other} and {module}, which are one module of the base. "
                    "Remove the tensors of one of them."
                )
