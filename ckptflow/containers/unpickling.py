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
_LONG_SLOT = struct.Struct("<I")
_NUMBERS = {
    ord(code): struct.Struct(form) for code, form in {"M": "<H", "J": "<i", "G": ">d"}.items()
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
_LONG_BINGET = re.compile(rb"j(?=(...[\0-\3]))", re.DOTALL)  # a slot is below PICKLE_STEPS
_SEARCH_BYTES = 1 << 18
_DICTS = ("collections.OrderedDict", "collections.defaultdict")
_SCALARS = (str, int, float, bytes, type(None), StandIn)


def unpickle(
    data: bytes,
    start: int = 0,
    persistent: Callable[[Any], Any] = lambda reference: StandIn("persistent", (reference,)),
    rebuild: Callable[[StandIn], Any] = lambda record: record,
    built: Callable[[StandIn], None] = lambda record: None,
) -> tuple[Any, int]:
    """Return the value of the pickle at ``start``, and the offset at which it ends.

    ``persistent`` resolves each persistent id. ``rebuild`` is given each call that the pickle asks
    for, and may return a value in its place. ``built`` is given each object once it has its state,
    and may reduce that state.
    """
    try:
        return _interpret(data, start, persistent, rebuild, built)
    except (IndexError, struct.error):  # past the end of the data, or of the stack
        raise MalformedError("its pickle ends early, or uses a value that it lacks") from None


def _interpret(
    data: bytes,
    start: int,
    persistent: Callable[[Any], Any],
    rebuild: Callable[[StandIn], Any],
    built: Callable[[StandIn], None],
) -> tuple[Any, int]:
    """Run the pickle's opcodes from ``start``, and return its value and the offset of its end.

    Classes, functions and calls become inert ``StandIn`` records. See ``unpickle`` for the three
    callbacks. The tests such as ``op in b"c"`` compare one byte with pickle's opcode letters.
    """
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []  # one for each open MARK, which starts a new stack
    memo: dict[int, Any] = {}
    # A pickle memoises every value, and fetches few again. Keeping all would take gigabytes.
    fetched_slots, memo_size = _find_fetched_slots(data, start), 0
    position = start
    # The index of a distributed checkpoint has 20 million opcodes, so the commonest come first.
    for _ in range(limits.PICKLE_STEPS):
        op = data[position]
        position += 1
        if op == 0x94:  # MEMOIZE
            if memo_size in fetched_slots:
                memo[memo_size] = stack[-1]
            memo_size += 1
        elif op == 0x68 or op == 0x6A:  # BINGET, LONG_BINGET
            slot = data[position] if op == 0x68 else _LONG_SLOT.unpack_from(data, position)[0]
            position += 1 if op == 0x68 else 4
            if slot not in memo:
                raise MalformedError("its pickle recalls a value that it never stored")
            stack.append(memo[slot])
        elif op == 0x4B:  # BININT1
            stack.append(data[position])
            position += 1
        elif op == 0x85:  # TUPLE1
            stack[-1] = (stack[-1],)
        elif op == 0x86:  # TUPLE2
            second = stack.pop()
            stack[-1] = (stack[-1], second)
        elif op == 0x52 or op == 0x81 or op == 0x92:  # REDUCE, NEWOBJ, NEWOBJ_EX
            if op == 0x92:
                stack.pop()  # keyword arguments
            args, function = stack.pop(), stack.pop()
            if not isinstance(args, tuple) or not isinstance(function, StandIn):
                raise MalformedError("its pickle has a malformed call")
            call = StandIn(function.name, args)
            stack.append(_build_dict(args) if call.name in _DICTS else rebuild(call))
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op == 0x7D:  # EMPTY_DICT
            stack.append({})
        elif op == 0x28:  # MARK
            if len(outer_stacks) == limits.PICKLE_NESTING:
                raise MalformedError(
                    f"its pickle is nested above the limit of {len(outer_stacks):,} levels"
                )
            outer_stacks.append(stack)
            stack = []
        elif op == 0x75:  # SETITEMS
            marked, stack = stack, outer_stacks.pop()
            _set_items(stack[-1], marked)
        elif op == 0x62:  # BUILD
            state = stack.pop()
            if isinstance(stack[-1], StandIn):  # an OrderedDict's state is only its _metadata
                stack[-1].state = state
                built(stack[-1])
        elif op == 0x71 or op == 0x72:  # BINPUT, LONG_BINPUT
            slot = data[position] if op == 0x71 else _LONG_SLOT.unpack_from(data, position)[0]
            position += 1 if op == 0x71 else 4
            memo_size += 1
            if slot in fetched_slots:
                memo[slot] = stack[-1]
        elif op in _NUMBERS:
            stack.append(_NUMBERS[op].unpack_from(data, position)[0])
            position += _NUMBERS[op].size
        elif op in _SIZED:  # text, bytes or a long integer, after its length
            width, decode = _SIZED[op]
            end = position + width + int.from_bytes(data[position : position + width], "little")
            if end > len(data):
                raise MalformedError("its pickle ends inside a value")
            stack.append(decode(data[position + width : end]))
            position = end
        elif op in b"tel1\x90\x91":  # the others that consume everything since the last MARK
            marked, stack = stack, outer_stacks.pop()
            _apply_marked(op, marked, stack)
        elif op in b"Q":  # BINPERSID
            stack.append(persistent(stack.pop()))
        elif op in b"c":  # GLOBAL
            end = data.find(b"\n", data.find(b"\n", position) + 1)
            if not position < end < position + 1024:
                raise MalformedError("its pickle has a malformed class name")
            stack.append(StandIn(data[position:end].decode().replace("\n", ".")))
            position = end + 1
        elif op in b"\x80\x95":  # PROTO, FRAME
            position += 1 if op == 0x80 else 8  # protocol and frame length
        elif op in b".":  # STOP
            return stack.pop(), position
        else:
            _apply_stack_opcode(op, stack)
    raise MalformedError(f"its pickle is above the limit of {limits.PICKLE_STEPS:,} instructions")


def _find_fetched_slots(data: bytes, start: int) -> set[int]:
    """Return a superset of the memo slots that the pickle fetches, without parsing it.

    Any bytes that look like a LONG_BINGET opcode count, even inside a string.
    """
    arguments: set[bytes] = set()
    for offset in range(start, len(data), _SEARCH_BYTES):  # in pieces, to keep each list short
        arguments.update(_LONG_BINGET.findall(data, offset, offset + _SEARCH_BYTES + 4))
    slots = {int.from_bytes(argument, "little") for argument in arguments}
    return slots.union(range(256))  # all that the one-byte BINGET can fetch


def _build_dict(args: tuple[Any, ...]) -> dict[Any, Any]:
    """Build a dict from a call's arguments: Python 2 passed the pairs, Python 3 sets them later."""
    result: dict[Any, Any] = {}
    pairs = args[0] if args and isinstance(args[0], list) else []
    while pairs:  # used up, so that one list cannot fill many dicts
        pair = pairs.pop()
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise MalformedError("its pickle has a malformed dict")
        _set_items(result, list(pair))
    return dict(reversed(result.items()))  # the pairs were popped last first


def _apply_marked(op: int, marked: list[Any], stack: list[Any]) -> None:
    """Apply an opcode to the values that were pushed since the last MARK."""
    if op in b"t\x91":  # TUPLE, FROZENSET
        stack.append(tuple(marked))
    elif op in b"l":  # LIST
        stack.append(marked)
    elif op in b"e\x90" and not isinstance(stack[-1], StandIn):  # APPENDS, ADDITEMS
        if not isinstance(stack[-1], list):
            raise MalformedError("its pickle appends to something that is no list")
        stack[-1].extend(marked)


def _apply_stack_opcode(op: int, stack: list[Any]) -> None:
    """Apply a pickle opcode that has no argument bytes and only changes the stack."""
    if op == 0x87:  # TUPLE3
        third, second, first = stack.pop(), stack.pop(), stack.pop()
        stack.append((first, second, third))
    elif op in b"]\x8f":  # EMPTY_LIST, EMPTY_SET; a set becomes a list, to avoid hashing
        stack.append([])
    elif op in b"s":  # SETITEM
        value, key = stack.pop(), stack.pop()
        _set_items(stack[-1], [key, value])
    elif op in b"a":  # APPEND
        _apply_marked(ord("e"), [stack.pop()], stack)
    elif op == 0x93:  # STACK_GLOBAL
        name, module = stack.pop(), stack.pop()
        if not isinstance(name, str) or not isinstance(module, str) or len(name + module) > 1024:
            raise MalformedError("its pickle has a malformed class name")
        stack.append(StandIn(f"{module}.{name}"))
    elif op in b"0":  # POP
        stack.pop()
    elif op in b"2":  # DUP
        stack.append(stack[-1])
    else:
        raise MalformedError(f"its pickle has the unknown instruction {op:#04x}")


def _set_items(target: Any, keys_and_values: list[Any]) -> None:
    """Set alternating keys and values on a dict, or on the stand-in for a subclass of dict."""
    if isinstance(target, StandIn):  # a subclass of dict
        target.state = target.state if isinstance(target.state, dict) else {}
        target = target.state
    if not isinstance(target, dict) or len(keys_and_values) % 2:
        raise MalformedError("its pickle has a malformed dict")
    for index in range(0, len(keys_and_values), 2):
        key = keys_and_values[index]
        target[key if type(key) is str else _safe_to_hash(key)] = keys_and_values[index + 1]


def _safe_to_hash(key: Any) -> Any:
    """Wrap nested tuples in a StandIn, since hashing them can take exponential time."""
    is_simple = isinstance(key, _SCALARS) or (
        isinstance(key, tuple) and len(key) < 16 and all(isinstance(k, _SCALARS) for k in key)
    )
    return key if is_simple else StandIn("key", (key,))
