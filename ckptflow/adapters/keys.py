"""Sorts an adapter's tensors by the module that each belongs to, and finds those in the base."""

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
_PART = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(\.(?!weight$|bias$)[^.]+)?(\.weight|(?P<bias>\.bias))?"
)
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.[^.]+)?(?=\.)")
_FROZEN = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module)(?=\.)")
_OUTER = re.compile(r"^((model|transformer|gpt_neox|language_model|thinker)\.)+")
# CLIP's and SigLIP's encoders had this level inside until early in transformers 5.
_INNER = re.compile(r"\.(vision_model|text_model)(?=\.(encoder|embeddings|head|\w+norm)\.)")


class Adapter(NamedTuple):
    updates: dict[str, Tensors]  # module -> part, such as lora_A
    whole: Tensors  # under the names that they have in a plain model
    includes_base: bool
    lacking: list[str]  # what peft wrapped, by the frozen weights' names, but has no trained part


def is_adapter(tensors: Tensors) -> bool:
    return any(".lora_" in key and _PART.fullmatch(key) for key in tensors)


def parse_adapter(tensors: Tensors, where: str) -> Adapter:
    updates: dict[str, Tensors] = defaultdict(dict)
    originals: Tensors = {}
    frozen: Tensors = {}
    trained: Tensors = {}
    for stored, tensor in tensors.items():
        key = stored.removeprefix(_WRAPPER)
        if match := _PART.fullmatch(key):
            held, name = updates[match["module"]], match["part"] + (match["bias"] or "")
        elif _TRAINED_COPY.search(key):
            held, name = trained, _TRAINED_COPY.sub("", key)
        elif ".original_module." in key:  # saved beside its trained copy, if the vocabulary grew
            held, name = originals, _FROZEN.sub("", key)
        else:
            held, name = frozen, _FROZEN.sub("", key)
        if held.setdefault(name, tensor) is not tensor:
            raise CkptflowError(f"{where} holds several adapters ({stored}). Save one alone.")
    with_weights = {name.rpartition(".")[0] for name in frozen if not name.endswith("bias")}
    includes_base = all(_FROZEN.sub("", f"{module}.")[:-1] in with_weights for module in updates)
    wrapped = {module for key in tensors for module in _list_wrappers(key.removeprefix(_WRAPPER))}
    lacking = sorted(
        (wrapped - updates.keys()) | (originals.keys() - trained.keys() - frozen.keys())
    )
    return Adapter(dict(updates), originals | frozen | trained, includes_base, lacking)


def _list_wrappers(key: str) -> list[str]:
    """Return the LoRA layers around a tensor. Stacked experts have one for each parameter."""
    ends = (match.start() for match in re.finditer(r"\.base_layer(?=\.)", key))
    return [] if ".token_adapter." in key else [key[:end] for end in ends]


def plain(key: str) -> str:
    """transformers calls some modules otherwise in memory than in its files."""
    key = _INNER.sub("", _OUTER.sub("", key)).replace(".block_sparse_moe.", ".mlp.")
    return HEAD if key == "embed_out.weight" else key


class BaseKeys:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._by_plain_name: dict[str, list[str]] = defaultdict(list)
        for key in tensors:
            self._by_plain_name[plain(key)].append(key)

    def find(self, *names: str) -> str | None:
        """The base's key for the first of these that it has."""
        for name in names:
            if name in self._tensors:
                return name
            if len(alike := self._by_plain_name.get(plain(name), [])) == 1:
                return alike[0]
        return None

    def refuse_repeated_modules(self, adapter: Adapter) -> None:
        """Refuse one module under two of its names, which would be merged twice."""
        first_with: dict[str, str] = {}
        for module in adapter.updates:
            key = self.find(f"{module}.weight") or plain(module)
            if (other := first_with.setdefault(key, module)) != module:
                raise CkptflowError(
                    f"The adapter has both {other} and {module}, which are one module of the base. "
                    "Remove the tensors of one of them."
                )
