"""How many of a padded embedding's rows are the model's. Only proven padding is trimmed."""

from typing import NamedTuple

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.base.units import count
from ckptflow.layouts.base import PaddedVocabulary
from ckptflow.layouts.checkpoint import SIDECAR
from ckptflow.tensors.padding import padding_rows
from ckptflow.tensors.recipes import Tensor, narrow
from ckptflow.tensors.stream import Reader

GIVEN, ARGS = "model.vocab_size", "args.vocab_size"
_NEARLY_ALL = 0.9  # a size below this share of the rows in use is taken for a mistake
_ROWS_AT_ONCE = 64


class Size(NamedTuple):
    """What someone says that the vocabulary's size is."""

    tokens: int
    origin: str
    reliable: bool = True


class Vocabulary(NamedTuple):
    size: int
    origin: str
    notes: list[str]
    warnings: list[str]
    unproven: int | None = None  # a smaller size that may well be right


def true_vocabulary(padded: PaddedVocabulary, sizes: list[Size], path: str) -> Vocabulary:
    """A row stays if any of these sizes covers it, or if it cannot be shown to be padding."""
    largest = max(sizes, key=lambda size: size.tokens)
    used = rows_in_use(padded.matrices, padded.rows, largest.tokens)
    explained = rule_explains(padded.rows, largest.tokens, padded.multiples)
    unreachable = any(size.reliable for size in sizes)
    proven = used == largest.tokens or (used == padded.rows and explained and unreachable)
    kept = largest.tokens if proven else used
    for size in sizes:
        relied_on = size.origin == GIVEN or (size is largest and size.origin not in (ARGS, SIDECAR))
        if relied_on and size.tokens < _NEARLY_ALL * kept:
            raise CkptflowError(
                f"{path} has {kept:,} embedding rows that are not padding, but {size.origin} gives "
                f"a vocabulary of {size.tokens:,}, which would cut them off. Check {GIVEN}, "
                "source.tokenizer and source.base."
            )
    origin = largest.origin if proven else "the tensors"
    notes, warnings = [], []
    if kept < padded.rows:
        notes.append(
            f"Trimmed {count(padded.rows - kept, 'row')} of padding, to the vocabulary of "
            f"{kept:,} (from {origin})."
        )
    if not proven:
        why = "they differ from the padding after them"
        if used == padded.rows:
            why = (
                "a token may reach them" if explained else "the padding rule does not explain them"
            )
        warnings.append(
            f"Kept {kept - largest.tokens:,} embedding rows beyond the vocabulary of "
            f"{largest.tokens:,} that {largest.origin} gives, since {why}. If tokens were added, "
            "set source.tokenizer to the tokenizer that has them; that also lets padding go."
        )
    elif smaller := [size for size in sizes if size.origin == GIVEN and size.tokens < kept]:
        warnings.append(f"{GIVEN} is {smaller[0].tokens:,}; took the {kept:,} that {origin} gives.")
    unproven = largest.tokens if kept == padded.rows and not proven else None
    return Vocabulary(kept, origin, notes, warnings, unproven)


def is_padding(matrices: list[Tensor], size: int, multiples: list[int]) -> bool:
    """Whether the rows past a vocabulary's size can be a trainer's padding."""
    rows = matrices[0].shape[0]
    used = rows_in_use(matrices, rows, size)
    return used == size or (used == rows and rule_explains(rows, size, multiples))


def rule_explains(rows: int, size: int, multiples: list[int]) -> bool:
    return any(-(-size // multiple) * multiple == rows for multiple in multiples)


def rows_in_use(matrices: list[Tensor], rows: int, at_least: int) -> int:
    """Converters pad with one row again and again. Those before that run may have been trained."""
    if at_least == rows or not matrices or any(matrix.shape[0] != rows for matrix in matrices):
        return rows
    with Reader() as reader:
        runs = [_final_run(reader, matrix, at_least) for matrix in matrices]
    used = max(start for start, _ in runs)
    if at_least < used < rows and not runs[0][1]:
        used += 1  # any other run may repeat the last real row
    return used


def _final_run(reader: Reader, matrix: Tensor, at_least: int) -> tuple[int, bool]:
    """Return where the equal rows at the end begin, and whether they are zeros or the mean row."""
    start = rows = matrix.shape[0]
    last = reader.read(narrow(matrix, 0, rows - 1, rows))
    while start > at_least:
        first = max(start - _ROWS_AT_ONCE, at_least)
        unlike = np.flatnonzero((reader.read(narrow(matrix, 0, first, start)) != last).any(axis=1))
        if unlike.size:
            start = first + int(unlike[-1]) + 1
            break
        start = first
    if not last.any() and start > at_least:
        # Megatron adds zeros after the mean rows of a torch_dist that it loads at a higher TP.
        earlier_start, is_mean = _final_run(reader, narrow(matrix, 0, 0, start), at_least)
        return (earlier_start if is_mean else start), True
    is_filler = not last.any() or (
        start > 0
        and np.array_equal(last, reader.read(padding_rows(narrow(matrix, 0, 0, start), 1)))
    )
    return (rows if start == rows - 1 and not is_filler else start), is_filler
