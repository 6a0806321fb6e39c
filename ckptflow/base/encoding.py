"""JSON in pieces, so that a plan of half a million parts is never one string in memory."""

import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec


def json_pieces(value: Any, depth: int = 2) -> Iterator[bytes]:
    """Each thing at ``depth`` is one piece."""
    if depth and isinstance(value, msgspec.Struct) and not value.__struct_config__.array_like:
        value = msgspec.structs.asdict(value)
    if not depth or not value or not isinstance(value, dict | list | tuple):
        yield msgspec.json.encode(value)
        return
    before, end = (b"{", b"}") if isinstance(value, dict) else (b"[", b"]")
    for member in value:
        if isinstance(value, dict):
            before, member = before + msgspec.json.encode(member) + b":", value[member]
        yield before
        yield from json_pieces(member, depth - 1)
        before = b","
    yield end


def digest_of(*values: Any) -> str:
    digest = hashlib.sha256()
    for piece in json_pieces(values, depth=3):
        digest.update(piece)
    return digest.hexdigest()
