"""Sizes as people write and read them."""

import re

from ckptflow.base.errors import CkptflowError

_PREFIXES = ("", "K", "M", "G", "T")


def parse_size(text: str | int, key: str) -> int:
    """Bytes in ``5GB``, ``512MiB`` or a plain number."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", str(text).strip().upper())
    size = 0
    if match:
        size = int(
            float(match[1]) * (1024 if match[3] else 1000) ** _PREFIXES.index(match[2] or "")
        )
    if size < 1:
        raise CkptflowError(f"{key}={text} is not a size. Write it like 5GB or 512MiB.")
    return size


def show_size(size: float) -> str:
    for prefix in _PREFIXES:
        if size < 999.95 or prefix == _PREFIXES[-1]:
            break
        size /= 1000
    return f"{size:.1f} {prefix}B" if prefix else f"{size:.0f} B"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
