"""JSON in pieces, so that a plan of half a million parts is never one string in memory."""

import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec


def json_pieces(value: Any, depth: int = 2) -> Iterator[bytes]:
    """Yield the JSON of a value in pieces, so that it is never one string in memory.

    Dicts, lists and structs are split ``depth`` levels down. Anything deeper is encoded whole.
    """
    if depth and isinstance(value, msgspec.Struct) and not value.__struct_config__.array_like:
        value = msgspec.structs.asdict(value)
    if not depth or not value or not isinstance(value, dict | list | tuple):
        yield msgspec.json.encode(value)
        return
    prefix, closing = (b"{", b"}") if isinstance(value, dict) else (b"[", b"]")
    for member in value:
        if isinstance(value, dict):
            prefix += msgspec.json.encode(member) + b":"
            member = value[member]
        yield prefix
        yield from json_pieces(member, depth - 1)
        prefix = b","
    yield closing


def as_json_dict(value: object) -> dict[str, Any]:
    """Return a struct or a dict as it would read back from JSON, with lists in place of tuples."""
    return msgspec.json.decode(msgspec.json.encode(value), type=dict[str, Any])


def digest_of(*values: Any) -> str:
    """Return the SHA-256 of the values' JSON, in hexadecimal."""
    digest = hashlib.sha256()
    for piece in json_pieces(values, depth=3):
        digest.update(piece)
    return digest.hexdigest()
