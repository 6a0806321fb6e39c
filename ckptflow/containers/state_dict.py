"""From the tree in a file to a flat ``name -> tensor`` mapping, as training code leaves it."""

import re
from collections.abc import Iterable
from typing import Any

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, some
from ckptflow.containers import read_tree
from ckptflow.containers.unpickling import StandIn
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Stored, Tensor

NESTS = ("state_dict", "model", "module", "model_state_dict")
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_fpw_module"}
_WRAPPERS |= {"_modules", "_parameters", "_buffers"}  # torch.save(model), without state_dict()
SKIPPED_TENSORS = "Skipped the tensors of "  # the verdict repeats the notes that begin so
_TRAINING_STATE = re.compile(r"optim|sched|rng|random|scaler|loops|callbacks|rerun|^args$")
_TENSOR_MAKERS = ("torch._utils.", "torch._tensor.", "torch.distributed.")


def children(node: Any) -> dict[Any, Any] | None:
    """The entries of a dict, or the attributes of an object such as a TorchScript module."""
    if isinstance(node, StandIn):
        node = node.state[0] if isinstance(node.state, tuple) and node.state else node.state
    return node if isinstance(node, dict) else None


def flatten(tree: Any, path: Place, separator: str = ".") -> dict[str, Stored]:
    """Every tensor in nested dicts, under its joined keys."""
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
            if (name := separator.join(keys)) in tensors:
                raise CkptflowError(f"{path} holds {name} twice.")
            tensors[name] = node
        elif isinstance(node, StandIn) and node.name.startswith(_TENSOR_MAKERS):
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


def read_state_dict(path: Place, notes: list[str]) -> dict[str, Stored]:
    """The model's tensors in one file, out of whatever they were nested in."""
    tree = read_tree(path)
    for _ in range(limits.NESTING):
        entries = tree if isinstance(tree, dict) else {}
        nest = next((key for key in NESTS if children(entries.get(key))), None)
        if nest is None:
            break
        if others := [key for key in entries if key != nest and isinstance(key, str)]:
            notes.append(f"Took the weights under '{nest}', and passed over {some(others)}.")
            notes += skipped_tensors_note({key: entries[key] for key in others})
        tree = entries[nest]
    if not (tensors := flatten(tree, path)):
        raise CkptflowError(f"{path} holds no named tensors. Set source.path to a state dict.")
    return tensors


def skipped_tensors_note(entries: dict[Any, Any]) -> list[str]:
    """Name the entries beside a model's own that hold tensors and are no training state."""
    return skipped_names_note(
        key for key, value in entries.items() if isinstance(key, str) and _holds_tensors(value)
    )


def skipped_names_note(entries: Iterable[str]) -> list[str]:
    """Do the same for entries that an index shows to hold tensors."""
    names = [name for name in entries if not _TRAINING_STATE.search(name)]
    return [f"{SKIPPED_TENSORS}{some(names)} in the checkpoint."] if names else []


def _holds_tensors(tree: Any) -> bool:
    waiting, seen = [tree], set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, Stored) and node.size > 1:  # a lone number is a step or a loss
            return True
        if id(node) not in seen:
            seen.add(id(node))
            waiting += node if isinstance(node, list | tuple) else (children(node) or {}).values()
    return False


def unwrapped(
    tensors: dict[str, Stored] | dict[str, Tensor], where: Place, known_names: bool = True
) -> dict[str, Tensor]:
    """Keys without what DDP, torch.compile, FSDP and activation checkpointing put in them.

    A model of no known family may really have a part called ``module``; there it goes only when
    every key begins with it.
    """
    names = [[part for part in key.split(".") if part not in _WRAPPERS] for key in tensors]
    if known_names:
        names = [[part for part in name if part != "module"] for name in names]
    while names and all(len(name) > 1 and name[0] == "module" for name in names):
        names = [name[1:] for name in names]
    result: dict[str, Tensor] = {}
    for parts, (key, tensor) in zip(names, tensors.items(), strict=True):
        if (name := ".".join(parts)) in result:
            raise CkptflowError(f"{where} holds {name} twice, once as {key}. Remove one of them.")
        result[name] = tensor
    return result
