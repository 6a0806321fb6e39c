"""Turns the nested contents of a training checkpoint into a flat ``name -> tensor`` mapping."""

import re
from collections.abc import Iterable
from typing import Any

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.containers import read_tree
from ckptflow.containers.unpickling import StandIn
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Stored, Tensor

NESTS = ("state_dict", "model", "module", "model_state_dict")
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_fpw_module"}
_WRAPPERS |= {"_modules", "_parameters", "_buffers"}  # torch.save(model), without state_dict()
SKIPPED_TENSORS = "Skipped the tensors of "  # the verdict repeats the notes that begin so
_TRAINING_STATE = re.compile(r"optim|sched|rng|random|scaler|loops|callbacks|rerun|^args$")
_TENSOR_CONSTRUCTORS = ("torch._utils.", "torch._tensor.", "torch.distributed.")


def children(node: Any) -> dict[Any, Any] | None:
    """Return a dict's entries or an object's attributes, as of a TorchScript module; else None."""
    if isinstance(node, StandIn):
        node = node.state
        if isinstance(node, tuple) and node:  # an object with __slots__ pickles (__dict__, slots)
            node = node[0]
    return node if isinstance(node, dict) else None


def flatten(tree: Any, path: Place, separator: str = ".") -> dict[str, Stored]:
    """Return every tensor in nested dicts and lists, named by its joined keys."""
    tensors: dict[str, Stored] = {}
    visited = 0

    def visit(node: Any, keys: tuple[str, ...]) -> None:
        nonlocal visited
        visited += 1
        if visited > 4 * limits.TENSORS or len(keys) > limits.NESTING:
            raise CkptflowError(
                f"{path} is above the limit of {limits.TENSORS:,} tensors "
                f"or of {limits.NESTING} levels of nesting."
            )
        if isinstance(node, Stored):
            name = separator.join(keys)
            if name in tensors:
                raise CkptflowError(f"{path} holds {name} twice.")
            tensors[name] = node
        elif isinstance(node, StandIn) and node.name.startswith(_TENSOR_CONSTRUCTORS):
            raise CkptflowError(
                f"{path}: {separator.join(keys)} is a quantised, sparse, sharded (FSDP) or other "
                f"special tensor ({node.name}), which is not supported. "
                "For one rank's file, set source.path to its folder; else save a dense state dict."
            )
        elif isinstance(node, StandIn) and node.name.endswith("multiarray._reconstruct"):
            raise CkptflowError(
                f"{path}: {separator.join(keys)} is a NumPy array, which is not supported. "
                "Save a state dict of torch tensors alone."
            )
        elif isinstance(node, list | tuple) and keys:
            for index, child in enumerate(node):
                visit(child, (*keys, str(index)))
        else:
            for key, child in (children(node) or {}).items():
                if isinstance(key, str | int):
                    visit(child, (*keys, str(key)[:1024]))

    if children(tree) is not None:
        visit(tree, ())
    limits.enforce(f"The number of tensors in {path}", len(tensors), limits.TENSORS)
    return tensors


def read_state_dict(path: Place, notes: list[str], entry: str = "") -> dict[str, Stored]:
    """Return the model's tensors in a file, descending into keys such as ``state_dict``.

    ``entry`` names another dict to take, such as "ema" or "app.ema". Messages for the user about
    skipped entries are appended to ``notes``.
    """
    tree, wanted = read_tree(path), entry.split(".") if entry else []
    for _ in range(limits.NESTING):
        entries = tree if isinstance(tree, dict) else {}
        model_key = next((key for key in (*wanted[:1], *NESTS) if children(entries.get(key))), None)
        if model_key is None:
            break
        if [model_key] == wanted[:1]:
            del wanted[0]
        others = [key for key in entries if key != model_key and isinstance(key, str)]
        if others:
            notes.append(
                f"Took the weights under '{model_key}', and skipped {join_first_few(others)}."
            )
            notes += skipped_tensors_note({key: entries[key] for key in others})
        tree = entries[model_key]
    if wanted:
        outermost = children(read_tree(path)) or {}
        raise no_such_entry_error(path, entry, map(str, outermost))
    tensors = flatten(tree, path)
    if not tensors:
        raise CkptflowError(f"{path} holds no named tensors. Set source.path to a state dict.")
    return tensors


def no_such_entry_error(path: Place, entry: str, entries: Iterable[str]) -> CkptflowError:
    return CkptflowError(
        f"source.state_dict={entry} is no dict of tensors in {path}, which has "
        f"{join_first_few(dict.fromkeys(entries), 8)}."
    )


def skipped_tensors_note(entries: dict[Any, Any]) -> list[str]:
    """Return a note on the skipped entries that have tensors and are not training state."""
    return skipped_names_note(
        key for key, value in entries.items() if isinstance(key, str) and _holds_tensors(value)
    )


def skipped_names_note(entries: Iterable[str]) -> list[str]:
    """Return a note that names these skipped entries, except for training state."""
    names = [name for name in entries if not _TRAINING_STATE.search(name)]
    return [f"{SKIPPED_TENSORS}{join_first_few(names)} in the checkpoint."] if names else []


def _holds_tensors(tree: Any) -> bool:
    """Return whether nested dicts, lists or objects contain a tensor of two or more elements."""
    pending, seen = [tree], set()
    while pending:
        node = pending.pop()
        if isinstance(node, Stored) and node.size > 1:  # a lone number is a step or a loss
            return True
        if id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, list | tuple):
                pending += node
            else:
                pending += (children(node) or {}).values()
    return False


def strip_wrappers(
    tensors: dict[str, Stored] | dict[str, Tensor], where: Place, is_supported: bool = True
) -> dict[str, Tensor]:
    """Remove what DDP, torch.compile, FSDP and activation checkpointing add to the keys.

    An unsupported architecture (``is_supported=False``) may really have a submodule called
    ``module``, so there it is removed only when every key begins with it.
    """
    wrappers = {*_WRAPPERS, "module"} if is_supported else _WRAPPERS
    names = [[part for part in key.split(".") if part not in wrappers] for key in tensors]
    while names and all(len(name) > 1 and name[0] == "module" for name in names):
        names = [name[1:] for name in names]
    result: dict[str, Tensor] = {}
    for parts, (key, tensor) in zip(names, tensors.items(), strict=True):
        name = ".".join(parts)
        if name in result:
            raise CkptflowError(f"{where} holds {name} twice, once as {key}. Remove one of them.")
        result[name] = tensor
    return result
