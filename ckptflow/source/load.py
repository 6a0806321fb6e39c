"""Reads a source's headers and configs into a checkpoint."""

import re
from pathlib import Path

from ckptflow.containers.base import damage_reported
from ckptflow.errors import CkptflowError
from ckptflow.families import Decoder
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import TOKEN_IDS, Found
from ckptflow.model import Cargo, Checkpoint, Description
from ckptflow.request import Source
from ckptflow.source import facts, side_files, tokenizers
from ckptflow.source.locate import Location
from ckptflow.source.record import Record, read_record

_ADAPTER = re.compile(r"(^|[._])lora_[AaBb]($|[._])|\.adapter\.linear_(in|out)\.")
_QUANTISED = re.compile(r"\.(qweight|qzeros|weight_scale(_inv)?|weight_packed|SCB|absmax|_amax)$")
_FLAT = re.compile(r"(^|\.)_?flat_param(_\d+)?$")


def load(location: Location, source: Source) -> Checkpoint:
    layout, root, path = LAYOUTS[location.layout], Path(location.root), location.path
    record = read_record(root)
    if record.layout != layout.name:  # it came with other weights in the same folder
        record = Record()
    with damage_reported(path, f"{layout.name} checkpoint"):
        files = [Path(file) for file in location.weights]
        found = layout.read(files, root, source.facts | record.architecture)
    _refuse_by_name(found, path)
    carried, token_ids = side_files.describe(location.side_files)
    given, notes = dict(source.facts), location.notes + found.notes
    if source.tokenizer:
        if not side_files.has_tokenizer(carried):
            raise CkptflowError(f"{source.tokenizer} holds no tokenizer. Check source.tokenizer.")
        beside = side_files.tokenizer_config(source.tokenizer)
        token_ids |= {key: beside[key] for key in TOKEN_IDS if key in beside}
        padded = found.placeholders.get("vocab_size")
        if padded and "vocab_size" not in found.facts | record.architecture | given:
            sizes = (beside.get("vocab_size"), tokenizers.count_tokens(location.side_files))
            if size := next((n for n in sizes if type(n) is int and n <= padded), None):
                given["vocab_size"] = size
                notes.append(f"Took the vocabulary size, {size}, from source.tokenizer.")
    arch, assumed, unstated, warnings = facts.settle(found, record, given, path)
    if isinstance(arch, Decoder):
        if arch.vocab_size > (found.options.padded_vocab or arch.vocab_size):
            raise CkptflowError(
                f"{path} has {found.options.padded_vocab} embedding rows, fewer than its "
                f"vocabulary of {arch.vocab_size}. Check model.vocab_size."
            )
        if not side_files.has_tokenizer(carried) and not record.random_weights:
            warnings.append("No tokenizer was found. Set source.tokenizer to bring one along.")
    checkable = found.options.tp > 1 and "num_heads" not in unstated
    if checkable and (problem := layout.tp_problem(arch, found.options)):
        raise CkptflowError(f"{path} is split {found.options.tp} ways, which {problem}.")
    if problem := layout.ep_problem(arch, found.options):
        raise CkptflowError(f"{path} has {found.options.ep} expert ranks, which {problem}.")
    own_config = found.hf_config if layout.source == "hf" else record.hf_config
    cargo = Cargo(
        side_files=carried,
        hf_config=(token_ids if isinstance(arch, Decoder) else {}) | own_config,
        extras=found.extras,
        random_weights=record.random_weights,
    )
    about = Description(
        path=path,
        layout=layout.name,
        arch=arch,
        options=found.options,
        cargo=cargo,
        files=location.weights,
        assumed=assumed,
        unstated=unstated,
        no_family=found.no_family,
        notes=list(dict.fromkeys(notes)),
        warnings=warnings,
    )
    return Checkpoint(about, found.stored)


def _refuse_by_name(found: Found, path: str) -> None:
    for tensors in found.stored.values():
        for key, tensor in tensors.items():
            if _ADAPTER.search(key):
                what, remedy = "a LoRA adapter", "Merge it into its model first"
            elif _QUANTISED.search(key) or tensor.dtype.startswith("float8"):
                what, remedy = "quantised weights", "Convert the unquantised model"
            elif _FLAT.search(key):
                what, remedy = "FSDP's flat parameters", "Save a full state dict"
            else:
                continue
            raise CkptflowError(f"{path} holds {what} ({key}), which is not supported. {remedy}.")
