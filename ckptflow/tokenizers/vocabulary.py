"""Finds the true vocabulary size of a padded embedding. Only proven padding is trimmed."""

from typing import NamedTuple

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.base.units import count
from ckptflow.layouts.base import PaddedVocabulary
from ckptflow.layouts.checkpoint import SIDECAR
from ckptflow.tensors.operations import narrow
from ckptflow.tensors.padding import padding_rows
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader

GIVEN, ARGS = "model.vocab_size", "args.vocab_size"
_NEARLY_ALL = 0.9  # a size below this share of the rows in use is taken for a mistake
_ROWS_AT_ONCE = 64


class Size(NamedTuple):
    """A vocabulary size, and the setting or file that it comes from."""

    tokens: int
    origin: str
    reliable: bool = True


class Vocabulary(NamedTuple):
    size: int
    origin: str
    notes: list[str]
    warnings: list[str]
    unproven: int | None = None  # a smaller size that may well be right


def find_unpadded_vocabulary(padded: PaddedVocabulary, sizes: list[Size], path: str) -> Vocabulary:
    """Return the number of embedding rows to keep, with notes and warnings on the choice.

    ``sizes`` are the vocabulary sizes that the configs and the tokenizer give. A row stays if any
    of them covers it, or if it cannot be shown to be padding.
    """
    largest = max(sizes, key=lambda size: size.tokens)
    used_rows = rows_in_use(padded.matrices, padded.rows, largest.tokens)
    matches_rule = matches_padding_rule(padded.rows, largest.tokens, padded.multiples)
    has_reliable_size = any(size.reliable for size in sizes)
    # The rows past the largest size are padding if they are all equal or, where none repeat, if
    # rounding that size up to the trainer's multiple explains them.
    rest_is_padding = used_rows == largest.tokens or (
        used_rows == padded.rows and matches_rule and has_reliable_size
    )
    kept = largest.tokens if rest_is_padding else used_rows
    for size in sizes:
        relied_on = size.origin == GIVEN or (size is largest and size.origin not in (ARGS, SIDECAR))
        if relied_on and size.tokens < _NEARLY_ALL * kept:
            raise CkptflowError(
                f"{path} has {kept:,} embedding rows that are not padding, but {size.origin} gives "
                f"a vocabulary of {size.tokens:,}, which would cut them off. Check {GIVEN}, "
                "source.tokenizer and source.base."
            )
    origin = largest.origin if rest_is_padding else "the tensors"
    notes, warnings = [], []
    if kept < padded.rows:
        notes.append(
            f"Trimmed {count(padded.rows - kept, 'row')} of padding, to the vocabulary of "
            f"{kept:,} (from {origin})."
        )
    if not rest_is_padding:
        if used_rows != padded.rows:
            why = "they differ from the padding after them"
        elif matches_rule:
            why = "a token may reach them"
        else:
            why = "the padding rule does not explain them"
        warnings.append(
            f"Kept {kept - largest.tokens:,} embedding rows beyond the vocabulary of "
            f"{largest.tokens:,} that {largest.origin} gives, since {why}. If tokens were added, "
            "set source.tokenizer to the tokenizer that has them; that also lets padding go."
        )
    else:
        smaller = [size for size in sizes if size.origin == GIVEN and size.tokens < kept]
        if smaller:
            warnings.append(
                f"{GIVEN} is {smaller[0].tokens:,}; took the {kept:,} that {origin} gives."
            )
    unproven = largest.tokens if kept == padded.rows and not rest_is_padding else None
    return Vocabulary(kept, origin, notes, warnings, unproven)


def is_padding(matrices: list[Tensor], size: int, multiples: list[int]) -> bool:
    """Return whether the rows past a vocabulary's size can be a trainer's padding."""
    rows = matrices[0].shape[0]
    used = rows_in_use(matrices, rows, size)
    return used == size or (used == rows and matches_padding_rule(rows, size, multiples))


def matches_padding_rule(rows: int, size: int, multiples: list[int]) -> bool:
    """Return whether rounding the size up to one of the multiples gives this many rows."""
    # -(-a // b) is a / b rounded up, in integers.
    return any(-(-size // multiple) * multiple == rows for multiple in multiples)


def rows_in_use(matrices: list[Tensor], rows: int, at_least: int) -> int:
    """Return how many of the ``rows`` of the embedding and the head may have been trained.

    Converters pad by repeating one row, so these are the rows before the final run of equal ones.
    The first ``at_least`` rows are taken to be in use.
    """
    if at_least == rows or not matrices or any(matrix.shape[0] != rows for matrix in matrices):
        return rows
    with Reader() as reader:
        runs = [_find_final_run(reader, matrix, at_least) for matrix in matrices]
    used = max(start for start, _ in runs)
    _, is_filler = runs[0]  # whether the embedding's run is of zeros or of the mean row
    if at_least < used < rows and not is_filler:
        used += 1  # the run may be copies of the last real row, so keep its first row
    return used


def _find_final_run(reader: Reader, matrix: Tensor, at_least: int) -> tuple[int, bool]:
    """Return where the equal rows at the end begin, and whether they are zeros or the mean row.

    The search goes backwards, and stops at row ``at_least``.
    """
    start = rows = matrix.shape[0]
    last_row = reader.read(narrow(matrix, 0, rows - 1, rows))
    while start > at_least:
        first = max(start - _ROWS_AT_ONCE, at_least)
        batch = reader.read(narrow(matrix, 0, first, start))
        differing = np.flatnonzero((batch != last_row).any(axis=1))
        if differing.size:
            start = first + int(differing[-1]) + 1
            break
        start = first
    if not last_row.any() and start > at_least:
        # Megatron adds zeros after the mean rows of a torch_dist that it loads at a higher TP.
        earlier_start, is_mean = _find_final_run(reader, narrow(matrix, 0, 0, start), at_least)
        return (earlier_start if is_mean else start), True
    is_filler = not last_row.any()
    if not is_filler and start > 0:
        mean_row = reader.read(padding_rows(narrow(matrix, 0, 0, start), 1))
        is_filler = np.array_equal(last_row, mean_row)
    if start == rows - 1 and not is_filler:  # one ordinary row is no run
        return rows, False
    return start, is_filler
