"""Reads a pickle as data. There is no import and no call here, so a pickle can run nothing.

Python's own unpickler, even with ``find_class`` replaced, lets a file set attributes on whatever
it is given, allocate gigabytes from a four-byte length and overflow the C stack.
"""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptflow.base import limits
from ckptflow.containers.base import MalformedError


@dataclass(eq=False, slots=True, repr=False)
class StandIn:
    """An inert stand-in for a class or function (``args`` is None), or for an object of it."""

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}>"


_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_NUMBERS = {
    ord(code): struct.Struct(form)
    for code, form in {"K": "<B", "M": "<H", "J": "<i", "G": ">d"}.items()
}
# opcode -> (bytes in the length that follows it, what the payload means)
_SIZED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    **{
        op: (width, lambda raw: raw.decode(errors="replace"))
        for op, width in {0x8C: 1, ord("X"): 4, 0x8D: 8, ord("U"): 1, ord("T"): 4}.items()
    },
    **{op: (width, bytes) for op, width in {ord("C"): 1, ord("B"): 4, 0x8E: 8, 0x96: 8}.items()},
    0x8A: (1, lambda raw: int.from_bytes(raw, "little", signed=True)),
}
_LONG_RECALL = re.compile(rb"j(?=(...[\0-\3]))", re.DOTALL)  # a slot is below PICKLE_STEPS
_DICTS = ("collections.OrderedDict", "collections.defaultdict")
_SCALARS = (str, int, float, bytes, type(None), StandIn)


def unpickle(
    data: bytes,
    start: int = 0,
    persistent: Callable[[Any], Any] = lambda reference: StandIn("persistent", (reference,)),
    rebuild: Callable[[StandIn], Any] = lambda record: record,
    built: Callable[[StandIn], None] = lambda record: None,
) -> tuple[Any, int]:
    """The value of the pickle at ``start``, and where it ends.

    ``rebuild`` sees each would-be call, and may return a value to stand for it. ``built`` sees each
    object once it has its state, and may cut that down.
    """
    try:
        return _interpret(data, start, persistent, rebuild, built)
    except (IndexError, struct.error):  # of the data or of the stack
        raise MalformedError("its pickle ends early, or uses a value that it lacks") from None


def _interpret(
    data: bytes,
    start: int,
    persistent: Callable[[Any], Any],
    rebuild: Callable[[StandIn], Any],
    built: Callable[[StandIn], None],
) -> tuple[Any, int]:
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    # A pickle stores every value for recall, and recalls few. Keeping all would take gigabytes.
    recalled, stored = _recalled_slots(data, start), 0
    at = start
    for _ in range(limits.PICKLE_STEPS):
        op = data[at]
        at += 1
        if op in b"hjqr":
            width = 1 if op in b"hq" else 4
            slot = int.from_bytes(data[at : at + width], "little")
            at += width
            if op in b"qr":
                stored += 1
                if slot in recalled:
                    memo[slot] = stack[-1]
            elif slot in memo:
                stack.append(memo[slot])
            else:
                raise MalformedError("its pickle recalls a value that it never stored")
        elif op == 0x94:
            if stored in recalled:
                memo[stored] = stack[-1]
            stored += 1
        elif op in _NUMBERS:
            stack.append(_NUMBERS[op].unpack_from(data, at)[0])
            at += _NUMBERS[op].size
        elif op in _SIZED:
            width, meaning = _SIZED[op]
            end = at + width + int.from_bytes(data[at : at + width], "little")
            if end > len(data):
                raise MalformedError("its pickle ends inside a value")
            stack.append(meaning(data[at + width : end]))
            at = end
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op in b"(":
            if len(outer) == limits.PICKLE_NESTING:
                raise MalformedError(
                    f"its pickle is nested above the limit of {len(outer):,} levels"
                )
            outer.append(stack)
            stack = []
        elif op in b"tuel1\x90\x91":
            marked, stack = stack, outer.pop()
            _close_mark(op, marked, stack)
        elif op in b"R\x81\x92":
            if op == 0x92:
                stack.pop()  # keyword arguments
            args, function = stack.pop(), stack.pop()
            if not isinstance(args, tuple) or not isinstance(function, StandIn):
                raise MalformedError("its pickle has a malformed call")
            call = StandIn(function.name, args)
            stack.append(_dict_from(args) if call.name in _DICTS else rebuild(call))
        elif op in b"b":
            state = stack.pop()
            if isinstance(stack[-1], StandIn):  # an OrderedDict's state is only its _metadata
                stack[-1].state = state
                built(stack[-1])
        elif op in b"Q":
            stack.append(persistent(stack.pop()))
        elif op in b"c":
            end = data.find(b"\n", data.find(b"\n", at) + 1)
            if not at < end < at + 1024:
                raise MalformedError("its pickle has a malformed class name")
            stack.append(StandIn(data[at:end].decode().replace("\n", ".")))
            at = end + 1
        elif op in b"\x80\x95":
            at += 1 if op == 0x80 else 8  # protocol and frame length
        elif op in b".":
            return stack.pop(), at
        else:
            _rearrange(op, stack)
    raise MalformedError(f"its pickle is above the limit of {limits.PICKLE_STEPS:,} instructions")


def _recalled_slots(data: bytes, start: int) -> set[int]:
    """Each slot that the bytes could be asking for, whether or not they are an instruction."""
    slots = {int.from_bytes(match[1], "little") for match in _LONG_RECALL.finditer(data, start)}
    return slots.union(range(256))


def _dict_from(args: tuple[Any, ...]) -> dict[Any, Any]:
    """Python 2 passed an OrderedDict its pairs; Python 3 sets them afterwards."""
    made: dict[Any, Any] = {}
    pairs = args[0] if args and isinstance(args[0], list) else []
    while pairs:  # used up, so that one list cannot fill many dicts
        pair = pairs.pop()
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise MalformedError("its pickle has a malformed dict")
        _set_items(made, list(pair))
    return dict(reversed(made.items()))


def _close_mark(op: int, marked: list[Any], stack: list[Any]) -> None:
    if op in b"t\x91":
        stack.append(tuple(marked))
    elif op in b"l":
        stack.append(marked)
    elif op in b"u":
        _set_items(stack[-1], marked)
    elif op in b"e\x90" and not isinstance(stack[-1], StandIn):
        if not isinstance(stack[-1], list):
            raise MalformedError("its pickle appends to something that is no list")
        stack[-1].extend(marked)


def _rearrange(op: int, stack: list[Any]) -> None:
    if op in b"\x85\x86\x87":
        stack.append(tuple(reversed([stack.pop() for _ in range(op - 0x84)])))
    elif op in b"}":
        stack.append({})
    elif op in b"]\x8f":  # a set becomes a list, so that nothing needs hashing
        stack.append([])
    elif op in b"s":
        value, key = stack.pop(), stack.pop()
        _set_items(stack[-1], [key, value])
    elif op in b"a":
        _close_mark(ord("e"), [stack.pop()], stack)
    elif op == 0x93:
        name, module = stack.pop(), stack.pop()
        if not isinstance(name, str) or not isinstance(module, str) or len(name + module) > 1024:
            raise MalformedError("its pickle has a malformed class name")
        stack.append(StandIn(f"{module}.{name}"))
    elif op in b"0":
        stack.pop()
    elif op in b"2":
        stack.append(stack[-1])
    else:
        raise MalformedError(f"its pickle has the unknown instruction {op:#04x}")


def _set_items(target: Any, flat: list[Any]) -> None:
    if isinstance(target, StandIn):  # a subclass of dict
        target.state = target.state if isinstance(target.state, dict) else {}
        target = target.state
    if not isinstance(target, dict) or len(flat) % 2:
        raise MalformedError("its pickle has a malformed dict")
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        # Hashing nested tuples can take exponential time or the whole stack.
        flat_key = isinstance(key, _SCALARS) or (
            isinstance(key, tuple) and len(key) < 16 and all(isinstance(k, _SCALARS) for k in key)
        )
        target[key if flat_key else StandIn("key", (key,))] = value
