"""What an adapter does to a head that shares its matrix with the embedding."""

import re
from typing import Any

from ckptflow.adapters.keys import (
    EMBEDDINGS,
    HEAD,
    Adapter,
    BaseKeys,
    Tensors,
    normalise_key,
)
from ckptflow.adapters.lora import TRAINABLE_TOKENS
from ckptflow.adapters.settings import AdapterSettings
from ckptflow.adapters.targets import find_tied_key
from ckptflow.base.errors import CkptflowError
from ckptflow.families.registry import find_family
from ckptflow.tensors.operations import transpose
from ckptflow.tensors.stream import Reader

_TIE_KEY = "tie_word_embeddings"
_MAYBE_TIED = re.compile(
    r"(.*\.)?(shared|\w*embeddings?|embed_tokens|embed_in|embed_out|wte|lm_head|decoder)\.weight"
)


def _is_tied(config: dict[str, Any], stores_head: bool) -> bool | None:
    """Return whether the head is tied to the embedding, or None if only the model's code knows."""
    for section in (config, config.get("text_config")):
        if isinstance(section, dict) and section.get(_TIE_KEY) is not None:
            return bool(section[_TIE_KEY])
    if not stores_head:
        return True
    family = find_family(config.get("model_type"))
    return bool(family.config_defaults.get(_TIE_KEY)) if family else None


def _have_tied_lora(embedding_update: Tensors, head_update: Tensors) -> bool:
    """Return whether the head's LoRA is the transpose of the embedding's.

    Only the small factors (hidden size by rank) are read and compared.
    """
    embedding_b, head_a = embedding_update.get("lora_embedding_B"), head_update.get("lora_A")
    if embedding_b is None or head_a is None:
        return False
    with Reader() as reader:
        return reader.read(transpose(embedding_b)).tobytes() == reader.read(head_a).tobytes()


class Tie:
    """Tracks tied weights, the embedding and the LM head, while an adapter is merged.

    A tied head gets a key of its own in ``tensors`` until ``resolve`` is called.
    """

    def __init__(
        self, tensors: Tensors, config: dict[str, Any], settings: AdapterSettings, where: object
    ) -> None:
        self._tensors, self._settings, self._where = tensors, settings, where
        keys = BaseKeys(tensors)
        embedding, head = keys.find(*EMBEDDINGS), keys.find(HEAD)
        self._stores_head = head is not None
        self._tied = False if "score.weight" in tensors else _is_tied(config, self._stores_head)
        self._tied_keys: tuple[str, ...] = ()
        if self._tied and embedding:
            self._tied_keys = (embedding, head or HEAD)
            tensors.setdefault(head or HEAD, tensors[embedding])

    @property
    def is_tied(self) -> bool:
        return bool(self._tied_keys)

    def share_replaced_tensor(self, before: Tensors) -> None:
        """If the adapter replaced only the embedding or only its tied head, use that for both.

        Resizing the vocabulary does so. ``before`` has the tensors from before the replacement.
        """
        replaced = [key for key in self._tied_keys if self._tensors[key] != before[key]]
        if len(replaced) == 1 and not self._is_trained_copy(replaced[0]):
            self._share(replaced[0])

    def resolve(self, adapter: Adapter, changed: list[str]) -> bool:
        """Return whether the adapter unties the LM head from the embedding, and update both.

        If they stay tied and equal, the head's temporary key is removed. ``changed`` has the keys
        of the tensors that the adapter changed.
        """
        if not self._tied_keys:
            self._refuse_a_possible_tie(changed)
            return False
        if self._were_trained_apart(adapter):
            return True
        embedding, head = self._tied_keys
        if not self._stores_head and self._tensors[head] == self._tensors[embedding]:
            del self._tensors[head]
        return False

    def _refuse_a_possible_tie(self, changed: list[str]) -> None:
        """Raise an error if a changed tensor may be tied to one that could not be identified."""
        touched = [key for key in changed if _MAYBE_TIED.fullmatch(key)]
        if touched and self._tied is not False:
            raise CkptflowError(
                f"The adapter changes {touched[0]}, which this model may tie to another tensor. "
                "Merge it with peft."
            )

    def _were_trained_apart(self, adapter: Adapter) -> bool:
        """Return whether the adapter trained the tied embedding and LM head separately.

        If it trained one tensor for both, give that tensor to both.
        """
        updates = {
            normalise_key(f"{module}.weight"): parts for module, parts in adapter.updates.items()
        }
        saved_in_full = [
            key
            for key in self._tied_keys
            if normalise_key(key) in map(normalise_key, adapter.whole)
        ]
        with_token_rows = [
            key
            for key in self._tied_keys
            if TRAINABLE_TOKENS in updates.get(normalise_key(key), ())
        ]
        with_lora = [
            key
            for key in self._tied_keys
            if normalise_key(key) in updates and key not in with_token_rows
        ]
        trained_separately = with_lora + [
            key for key in saved_in_full if self._is_trained_copy(key)
        ]
        if with_token_rows and trained_separately:
            raise CkptflowError(
                f"The adapter has trainable tokens in {with_token_rows[0]}, and trains the tied "
                f"{trained_separately[0]} too. Merge it with peft."
            )
        if with_token_rows:
            return self._have_different_rows(with_token_rows)
        embedding, head = self._tied_keys
        tying_setting = find_tied_key(self._settings, self._where)
        if tying_setting == "modules_to_save":
            if with_lora or embedding not in saved_in_full:
                raise self._build_tying_error()
            if head not in saved_in_full:
                self._share(embedding)
            return False  # two saved copies are compared later, as all tied weights are
        if tying_setting:
            embedding_update = updates.get(normalise_key(embedding), {})
            head_update = updates.get(normalise_key(head), {})
            if not _have_tied_lora(embedding_update, head_update):
                raise self._build_tying_error()
        return bool(trained_separately)

    def _have_different_rows(self, with_token_rows: list[str]) -> bool:
        """Return whether trainable tokens give the embedding and the head different rows.

        peft gives the embedding's trained rows to a tied head, but not the other way round.
        """
        embedding, _ = self._tied_keys
        if with_token_rows == [embedding]:
            self._share(embedding)
            return False
        indices = self._settings.trainable_token_indices
        indices_differ = isinstance(indices, dict) and len(set(map(tuple, indices.values()))) > 1
        return indices_differ or embedding not in with_token_rows

    def _build_tying_error(self) -> CkptflowError:
        return CkptflowError(
            f"{self._where} has ensure_weight_tying=true, so peft would tie the embedding and the "
            "head as it loads, but the adapter's tensors for them differ. If they were trained "
            "apart, set ensure_weight_tying to false."
        )

    def _share(self, key: str) -> None:
        """Set both the embedding and the tied head to the tensor at ``key``."""
        self._tensors.update(dict.fromkeys(self._tied_keys, self._tensors[key]))

    def _is_trained_copy(self, key: str) -> bool:
        """Return whether peft trained an untied copy of the tensor, for ``modules_to_save``."""
        module = normalise_key(key).removesuffix(".weight")
        return any(module.endswith(normalise_key(name)) for name in self._settings.modules_to_save)
