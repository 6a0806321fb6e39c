"""Sizes as people write and read them."""

import re

from ckptflow.base.errors import CkptflowError

_PREFIXES = ("", "K", "M", "G", "T")


def parse_size(text: str | int, key: str) -> int:
    """Return the bytes in ``5GB``, ``512MiB`` or a plain number. An error names the ``key``."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", str(text).strip().upper())
    size = 0
    if match:
        number, prefix, is_binary = match.groups(default="")
        base = 1024 if is_binary else 1000
        size = int(float(number) * base ** _PREFIXES.index(prefix))
    if size < 1:
        raise CkptflowError(f"{key}={text} is not a size. Write it like 5GB or 512MiB.")
    return size


def show_size(size: float) -> str:
    """Format a number of bytes in decimal units, such as ``1.5 GB``."""
    for prefix in _PREFIXES:
        if size < 999.95 or prefix == _PREFIXES[-1]:  # 999.95 would be shown as 1000.0
            break
        size /= 1000
    return f"{size:.1f} {prefix}B" if prefix else f"{size:.0f} B"


def count(number: int, noun: str) -> str:
    """Format a number with its noun, such as ``1 file`` or ``2,000 files``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
