"""Puts the special tokens that a model was trained with into the configs taken from its base.

An adapter has no config of its own, so only its tokenizer records a new end or padding token.
"""

import json
from typing import Any

from msgspec.structs import replace

from ckptflow.layouts.checkpoint import Attachments, ExtraFile
from ckptflow.model.architecture import Architecture
from ckptflow.source.surroundings import Surroundings
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, optional_json
from ckptflow.tokenizers.extra_files import GENERATION, has_tokenizer
from ckptflow.tokenizers.token_ids import EOS, Config, as_list
from ckptflow.tokenizers.tokenizer import Tokenizer

PAD = "pad_token_id"


def prefer_trained_ids(
    attachments: Attachments, arch: Architecture, surroundings: Surroundings, tokenizer: Tokenizer
) -> tuple[Attachments, list[str]]:
    """Replace the base's special token ids in the configs with those of the trained tokenizer.

    Return the updated attachments (config and extra files), and a warning for each changed id.
    """
    config, files = attachments.hf_config, dict(attachments.extra_files)
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    # A reward model scores the last token that is not padding, so its config must have that id.
    has_score_weight = "score.weight" in getattr(arch, "tensors", ())
    is_reward_model = has_score_weight or bool(getattr(arch, "num_labels", 0))
    trained = _find_trained_ids(surroundings, tokenizer, is_reward_model) if config else {}
    if text_config.get(PAD) is None and not is_reward_model:
        trained.pop(PAD, None)  # transformers would freeze that row in training
    vocab_size = getattr(arch, "vocab_size", text_config.get("vocab_size"))
    if type(vocab_size) is int:
        trained = {key: id_ for key, id_ in trained.items() if max(as_list(id_)) < vocab_size}
    changed = {
        key: id_ for key, id_ in trained.items() if not _includes_all(text_config.get(key), id_)
    }
    text_config |= changed  # in place, so this updates ``config``
    config |= {key: id_ for key, id_ in changed.items() if key in config}
    warnings = [
        f"Took {key}={id_} from the tokenizer, not the base." for key, id_ in changed.items()
    ]
    if GENERATION in files and trained:
        old_generation = _read_config(files[GENERATION])
        new_generation = old_generation | {
            key: id_ for key, id_ in changed.items() if key in old_generation and key != EOS
        }
        if EOS in trained and not _includes_all(old_generation.get(EOS), trained[EOS]):
            new_generation[EOS] = as_list(old_generation.get(EOS)) + as_list(trained[EOS])
            warnings.append(f"Added the end token {trained[EOS]} to {GENERATION}, which lacked it.")
        if new_generation != old_generation:
            files[GENERATION] = ExtraFile(text=json_bytes(new_generation).decode())
    return replace(attachments, extra_files=files, hf_config_text=json.dumps(config)), warnings


def _find_trained_ids(
    surroundings: Surroundings, tokenizer: Tokenizer, is_reward_model: bool
) -> Config:
    """Return the special token ids in which the tokenizer differs from the base's.

    A reward model's padding id is always included.
    """
    paths = {path for name, path in surroundings.extra_files.items() if has_tokenizer([name])}
    if paths <= set(surroundings.base_tokenizer.values()) and not is_reward_model:
        return {}  # the tokenizer is the base's own
    base_ids = Tokenizer(surroundings.base_tokenizer).tokens.ids
    return {
        key: id_
        for key, id_ in tokenizer.tokens.ids.items()
        if id_ != base_ids.get(key) or (key == PAD and is_reward_model)
    }


def _includes_all(configured: Any, ids: Any) -> bool:
    return all(id_ in as_list(configured) for id_ in as_list(ids))


def _read_config(file: ExtraFile) -> Config:
    if file.path:
        return optional_json(Place(file.path)) or {}
    return dict(json.loads(file.text))
