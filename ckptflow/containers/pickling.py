"""Writes pickles that name torch's classes without importing them.

Protocol 2 with no memo: the bytes depend on the values alone, and torch's restricted loader knows
every instruction.
"""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptflow.containers.unpickling import StandIn


class Raw(NamedTuple):
    """Instructions that leave one value on the stack."""

    code: bytes


def dumps(value: Any) -> bytes:
    return b"\x80\x02" + encode(value) + b"."  # PROTO 2, the value, STOP


def pairs(mapping: Mapping[Any, Any]) -> bytes:
    """Encode a dict's keys and values without the dict, so that they can be joined to others."""
    return b"".join(encode(key) + encode(value) for key, value in mapping.items())


def dict_of(encoded_pairs: bytes) -> Raw:
    """Return the instructions that build a dict from the result of ``pairs``."""
    if not encoded_pairs:
        return Raw(b"}")  # EMPTY_DICT
    return Raw(b"}(" + encoded_pairs + b"u")  # EMPTY_DICT, MARK, the pairs, SETITEMS


def persistent(reference: Any) -> Raw:
    """Return the instructions for a persistent id, which is how torch refers to a storage."""
    return Raw(encode(reference) + b"Q")  # BINPERSID


def instance(name: str, state: Any) -> StandIn:
    """Return a stand-in for an object of the named class, with this state."""
    return StandIn(name, (), state)


def encode(value: Any) -> bytes:
    """Return the pickle instructions for a value, without the protocol header and STOP."""
    match value:
        case str():
            raw = value.encode()
            return b"X" + struct.pack("<I", len(raw)) + raw  # BINUNICODE
        case bool():
            return b"\x88" if value else b"\x89"  # NEWTRUE, NEWFALSE
        case int() if -(1 << 31) <= value < 1 << 31:
            return b"J" + struct.pack("<i", value)  # BININT
        case int():
            raw = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            return b"\x8a" + bytes([len(raw)]) + raw  # LONG1
        case Raw():
            return value.code
        case tuple():  # MARK, the items, TUPLE; or EMPTY_TUPLE
            return b"(" + b"".join(map(encode, value)) + b"t" if value else b")"
        case None:
            return b"N"  # NONE
        case float():
            return b"G" + struct.pack(">d", value)  # BINFLOAT
        case list():  # EMPTY_LIST, then MARK, the items, APPENDS
            return b"](" + b"".join(map(encode, value)) + b"e" if value else b"]"
        case dict():
            return dict_of(pairs(value)).code
        case StandIn():
            module, _, name = value.name.rpartition(".")
            code = f"c{module}\n{name}\n".encode()  # GLOBAL
            if value.args is None:  # the class or function itself
                return code
            if value.state is None:
                return code + encode(value.args) + b"R"  # REDUCE: a call
            return code + encode(value.args) + b"\x81" + encode(value.state) + b"b"  # NEWOBJ, BUILD
    raise TypeError(f"cannot pickle {type(value).__name__}")
