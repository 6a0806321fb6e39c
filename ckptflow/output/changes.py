"""The settings that a user may give the output in place of the source's."""

import dataclasses
import json
from typing import Any

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.families import Decoder
from ckptflow.layouts.base import TOKEN_IDS
from ckptflow.layouts.checkpoint import Attachments, Description, ExtraFile, Options
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json
from ckptflow.tokenizers.extra_files import GENERATION

KEYS = ("context_length", *TOKEN_IDS)
_CONTEXT = "max_position_embeddings"


def requested_changes(options: Options) -> dict[str, Any]:
    return {key: getattr(options, key) for key in KEYS if getattr(options, key) is not None}


def apply_changes(source: Description, options: Options) -> Description:
    """Return the description with the context length and token ids that ``target.*`` gives."""
    asked = requested_changes(options)
    if not asked:
        return source
    notes = [f"The output has {key}={value}, as asked." for key, value in asked.items()]
    source = replace(source, notes=source.notes + notes)
    if length := asked.pop("context_length", None):
        source = _with_context(source, length)
    return replace(source, attachments=_with_ids(source, asked)) if asked else source


def _with_context(source: Description, length: int) -> Description:
    """Return the description with another context length. Refuse a model without RoPE."""
    arch, config = source.arch, source.attachments.hf_config
    if isinstance(arch, Decoder) and not arch.learned_positions:
        return replace(source, arch=dataclasses.replace(arch, context_length=length))
    # An unsupported architecture has the context length only in its config.json.
    text_config = _text_config(config)
    if isinstance(arch, Decoder) or not (
        text_config.get("rope_parameters") or text_config.get("rope_theta")
    ):
        raise CkptflowError(
            f"target.context_length needs a model with RoPE, and {source.path} shows none."
        )
    text_config[_CONTEXT] = length
    return replace(
        source, attachments=replace(source.attachments, hf_config_text=json.dumps(config))
    )


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def _with_ids(source: Description, ids: dict[str, Any]) -> Attachments:
    """Return the source's attachments with these token ids in the model and generation configs."""
    config, files = source.attachments.hf_config, dict(source.attachments.extra_files)
    vocab_size = getattr(source.arch, "vocab_size", _text_config(config).get("vocab_size"))
    for key, value in ids.items():
        if (
            type(vocab_size) is not int
            or max(value if isinstance(value, list) else [value]) >= vocab_size
        ):
            raise CkptflowError(f"target.{key}={value} is not in the vocabulary of {source.path}.")
    _text_config(config).update(ids)
    if file := files.get(GENERATION):  # generation stops at the ids in this file
        generation = read_json(Place(file.path)) if file.path else json.loads(file.text)
        files[GENERATION] = ExtraFile(text=json_bytes(generation | ids).decode())
    return replace(source.attachments, extra_files=files, hf_config_text=json.dumps(config | ids))
