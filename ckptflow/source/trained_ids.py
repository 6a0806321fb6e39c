"""Puts the special tokens that a model was trained with into the configs that its base lends.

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
    attachments: Attachments, arch: Architecture, around: Surroundings, tokenizer: Tokenizer
) -> tuple[Attachments, list[str]]:
    """Return the attachments with the tokenizer's ids, and a warning for each that changed."""
    config, files = attachments.hf_config, dict(attachments.extra_files)
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    # A reward model scores the last token that is not padding, so its config must have that id.
    is_scorer = bool(getattr(arch, "num_labels", 0)) or "score.weight" in getattr(
        arch, "tensors", ()
    )
    trained = _trained_ids(around, tokenizer, is_scorer) if config else {}
    if text.get(PAD) is None and not is_scorer:
        trained.pop(PAD, None)  # transformers would freeze that row in training
    rows = getattr(arch, "vocab_size", text.get("vocab_size"))
    if type(rows) is int:
        trained = {key: id_ for key, id_ in trained.items() if max(as_list(id_)) < rows}
    changed = {key: id_ for key, id_ in trained.items() if not _includes(text.get(key), id_)}
    text |= changed
    config |= {key: id_ for key, id_ in changed.items() if key in config}
    warnings = [
        f"Took {key}={id_} from the tokenizer, not the base." for key, id_ in changed.items()
    ]
    if GENERATION in files and trained:
        before = _read(files[GENERATION])
        after = before | {key: id_ for key, id_ in changed.items() if key in before and key != EOS}
        if EOS in trained and not _includes(before.get(EOS), trained[EOS]):
            after[EOS] = as_list(before.get(EOS)) + as_list(trained[EOS])
            warnings.append(f"Added the end token {trained[EOS]} to {GENERATION}, which lacked it.")
        if after != before:
            files[GENERATION] = ExtraFile(text=json_bytes(after).decode())
    return replace(attachments, extra_files=files, hf_config_text=json.dumps(config)), warnings


def _trained_ids(around: Surroundings, tokenizer: Tokenizer, is_scorer: bool) -> Config:
    """Return the ids in which the tokenizer differs from the base's."""
    paths = {path for name, path in around.extra_files.items() if has_tokenizer([name])}
    if paths <= set(around.base_tokenizer.values()) and not is_scorer:
        return {}
    of_base = Tokenizer(around.base_tokenizer).tokens.ids
    return {
        key: id_
        for key, id_ in tokenizer.tokens.ids.items()
        if id_ != of_base.get(key) or (key == PAD and is_scorer)
    }


def _includes(stated: Any, ids: Any) -> bool:
    return all(id_ in as_list(stated) for id_ in as_list(ids))


def _read(file: ExtraFile) -> Config:
    return (optional_json(Place(file.path)) or {}) if file.path else dict(json.loads(file.text))
