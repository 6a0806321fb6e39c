"""What an adapter does to a head that shares its matrix with the embedding."""

import re
from typing import Any

from ckptflow.adapters.keys import (
    EMBEDDINGS,
    HEAD,
    Adapter,
    BaseKeys,
    Tensors,
    plain,
)
from ckptflow.adapters.lora import TOKENS
from ckptflow.adapters.settings import AdapterSettings
from ckptflow.adapters.targets import find_tied_key
from ckptflow.base.errors import CkptflowError
from ckptflow.families.registry import find_family
from ckptflow.tensors.recipes import transpose
from ckptflow.tensors.stream import Reader

_FLAG = "tie_word_embeddings"
_MAYBE_TIED = re.compile(
    r"(.*\.)?(shared|\w*embeddings?|embed_tokens|embed_in|embed_out|wte|lm_head|decoder)\.weight"
)


def _is_tied(config: dict[str, Any], stores_head: bool) -> bool | None:
    """None if only the model's own code knows."""
    for holder in (config, config.get("text_config")):
        if isinstance(holder, dict) and holder.get(_FLAG) is not None:
            return bool(holder[_FLAG])
    if not stores_head:
        return True
    family = find_family(config.get("model_type"))
    return bool(family.config_defaults.get(_FLAG)) if family else None


def _share_a_factor(of_embedding: Tensors, of_head: Tensors) -> bool:
    """Return whether the head's update is the embedding's, going by the small factor of each."""
    left, right = of_embedding.get("lora_embedding_B"), of_head.get("lora_A")
    if left is None or right is None:
        return False
    with Reader() as reader:
        return reader.read(transpose(left)).tobytes() == reader.read(right).tobytes()


class Tie:
    """Gives a tied head a key of its own in ``tensors``, for as long as the adapter is applied."""

    def __init__(
        self, tensors: Tensors, config: dict[str, Any], settings: AdapterSettings, where: object
    ) -> None:
        self._tensors, self._settings, self._where = tensors, settings, where
        keys = BaseKeys(tensors)
        embedding, head = keys.find(*EMBEDDINGS), keys.find(HEAD)
        self._stores_head = head is not None
        self._tied = False if "score.weight" in tensors else _is_tied(config, self._stores_head)
        self._pair: tuple[str, ...] = ()
        if self._tied and embedding:
            self._pair = (embedding, head or HEAD)
            tensors.setdefault(head or HEAD, tensors[embedding])

    @property
    def is_tied(self) -> bool:
        return bool(self._pair)

    def share_what_was_replaced(self, before: Tensors) -> None:
        """A resized matrix is still both."""
        replaced = [key for key in self._pair if self._tensors[key] != before[key]]
        if len(replaced) == 1 and not self._is_a_copy(replaced[0]):
            self._share(replaced[0])

    def is_broken_by(self, adapter: Adapter, changed: list[str]) -> bool:
        """Leaves the pair with what each of them computed with in training."""
        if not self._pair:
            self._refuse_a_possible_tie(changed)
            return False
        if self._were_trained_apart(adapter):
            return True
        embedding, head = self._pair
        if not self._stores_head and self._tensors[head] == self._tensors[embedding]:
            del self._tensors[head]
        return False

    def _refuse_a_possible_tie(self, changed: list[str]) -> None:
        if self._tied is not False and (touched := list(filter(_MAYBE_TIED.fullmatch, changed))):
            raise CkptflowError(
                f"The adapter changes {touched[0]}, which this model may tie to another tensor. "
                "Merge it with peft."
            )

    def _were_trained_apart(self, adapter: Adapter) -> bool:
        updates = {plain(f"{module}.weight"): parts for module, parts in adapter.updates.items()}
        saved = [key for key in self._pair if plain(key) in map(plain, adapter.whole)]
        with_tokens = [key for key in self._pair if TOKENS in updates.get(plain(key), ())]
        with_lora = [key for key in self._pair if plain(key) in updates and key not in with_tokens]
        apart = with_lora + list(filter(self._is_a_copy, saved))
        if with_tokens and apart:
            raise CkptflowError(
                f"The adapter has trainable tokens in {with_tokens[0]}, and trains the tied "
                f"{apart[0]} too. Merge it with peft."
            )
        if with_tokens:
            return self._have_other_rows(with_tokens)
        embedding, head = self._pair
        tied_key = find_tied_key(self._settings, self._where)
        if tied_key == "modules_to_save":
            if with_lora or embedding not in saved:
                raise self._build_tying_error()
            if head not in saved:
                self._share(embedding)
            return False  # two copies are compared later, as any tied pair is
        if tied_key and not _share_a_factor(*(updates.get(plain(key), {}) for key in self._pair)):
            raise self._build_tying_error()
        return bool(apart)

    def _have_other_rows(self, with_tokens: list[str]) -> bool:
        """peft gives the embedding's trained rows to a tied head, but not the other way round."""
        embedding, _ = self._pair
        if with_tokens == [embedding]:
            self._share(embedding)
            return False
        indices = self._settings.trainable_token_indices
        differ = isinstance(indices, dict) and len(set(map(tuple, indices.values()))) > 1
        return differ or embedding not in with_tokens

    def _build_tying_error(self) -> CkptflowError:
        return CkptflowError(
            f"{self._where} has ensure_weight_tying=true, so peft would tie the embedding and the "
            "head as it loads, but the adapter's tensors for them differ. If they were trained "
            "apart, set ensure_weight_tying to false."
        )

    def _share(self, key: str) -> None:
        self._tensors.update(dict.fromkeys(self._pair, self._tensors[key]))

    def _is_a_copy(self, key: str) -> bool:
        """peft trains a copy of each of ``modules_to_save``, which nothing else shares."""
        module = plain(key).removesuffix(".weight")
        return any(module.endswith(plain(name)) for name in self._settings.modules_to_save)
