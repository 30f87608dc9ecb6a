"""Reads a pickle as a description: which calls it asks for, without making any.

``pickle.Unpickler`` with a strict ``find_class`` would not do. It hashes keys, so a few bytes can
overflow the stack or take for ever, and it sizes its memo by a number from the file.
"""

from __future__ import annotations

import io
import pickletools
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorvfs.checkpoint.model.faults import CutShort, Malformed

MAX_PICKLE_BYTES = 256 << 20
MAX_OPCODES = 5_000_000  # A tensor takes about 30.


class Global(NamedTuple):
    """The name of a class or function."""

    module: str
    name: str


class OldString(str):
    """A string of Python 2, which may be text or an array's bytes."""

    stored: bytes

    def __new__(cls, stored: bytes) -> OldString:
        text = super().__new__(cls, stored.decode(errors="backslashreplace"))
        text.stored = stored
        return text


class Record:
    """Stands for a dict, or for what calling ``maker`` would give."""

    __slots__ = ("arguments", "elements", "maker", "pairs", "state")

    def __init__(self, maker: object = None, arguments: object = ()) -> None:
        if not isinstance(arguments, tuple):
            raise TypeError("the arguments of a call are no tuple")
        self.maker, self.arguments = maker, arguments
        self.pairs: list[tuple[Any, Any]] = []
        self.elements: list[Any] = []
        self.state: Any = None


def parse(
    file: io.BytesIO,
    persistent: Callable[[Any], object] = lambda _: None,
    max_opcodes: int | None = None,
) -> Any:
    """Read one pickle. ``persistent`` gives what stands for a persistent id."""
    try:
        return _Machine(persistent).run(file, max_opcodes or MAX_OPCODES)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, Warning) as error:
        place = file.tell()
        kind = Malformed if file.read(1) else CutShort
        raise kind(f"its pickle breaks off at byte {place}: {str(error)[:200]}") from error


_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "NONE"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


class _Machine:
    """The pickle machine. Sets become lists, so that nothing is ever hashed or compared."""

    def __init__(self, persistent: Callable[[Any], object]) -> None:
        self._persistent = persistent
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []

    def run(self, file: io.BytesIO, max_opcodes: int) -> Any:
        memo: dict[Any, Any] = {}
        for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            name = opcode.name
            if count == max_opcodes:
                raise Malformed(f"its pickle passes the limit of {max_opcodes:,} instructions")
            if name in _LITERALS:
                self._stack.append(argument)
            elif name in ("BINPUT", "LONG_BINPUT", "PUT"):
                memo[_slot(argument)] = self._stack[-1]
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                self._stack.append(memo[argument])
            elif name == "MEMOIZE":
                memo[len(memo)] = self._stack[-1]
            elif name == "MARK":
                self._outer.append(self._stack)
                self._stack = []
            elif not self._change(name):
                value = self._make(name, argument)
                self._stack.append(value)
        return self._stack.pop()

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._outer.pop()
        return items

    def _popped(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _change(self, name: str) -> bool:
        """Carry out an instruction that pushes nothing; False if it is of the other kind."""
        if name not in _CHANGES:
            return False
        match name:
            case "SETITEM" | "SETITEMS":
                items = self._popped(2) if name == "SETITEM" else self._marked()
                self._stack[-1].pairs += zip(items[::2], items[1::2], strict=True)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._popped(1) if name == "APPEND" else self._marked()
                target = self._stack[-1]
                (target.elements if isinstance(target, Record) else target).extend(items)
            case "BUILD":
                state = self._stack.pop()
                if isinstance(self._stack[-1], Record):
                    self._stack[-1].state = state
            case "POP" if self._stack:
                self._stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
        return True

    def _make(self, name: str, argument: Any) -> Any:
        match name:
            case "TUPLE":
                return tuple(self._marked())
            case "REDUCE" | "NEWOBJ":
                return Record(*self._popped(2))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._popped(0 if name == "EMPTY_TUPLE" else int(name[-1])))
            case "NEWTRUE" | "NEWFALSE":
                return name == "NEWTRUE"
            case "BINPERSID" | "PERSID":
                return self._persistent(self._stack.pop() if argument is None else argument)
            case "EMPTY_DICT" | "DICT":
                items, record = self._marked() if name == "DICT" else [], Record()
                record.pairs += zip(items[::2], items[1::2], strict=True)
                return record
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self._marked()
            case (
                "STRING" | "BINSTRING" | "SHORT_BINSTRING"
            ):  # Python 2's, which torch takes as UTF-8.
                return argument if argument.isascii() else OldString(argument.encode("latin-1"))
            case "GLOBAL":
                return Global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return Global(*map(str.__str__, self._popped(2)))
            case "EXT1" | "EXT2" | "EXT4":
                return Global("copyreg", f"extension {argument}")
            case "NEWOBJ_EX":
                maker, arguments, keywords = self._popped(3)
                record = Record(maker, arguments)
                record.state = keywords
                return record
            case "INST":
                return Record(Global(*argument.split(" ", 1)), tuple(self._marked()))
            case "OBJ":
                maker, *arguments = self._marked()
                return Record(maker, tuple(arguments))
            case "DUP":
                return self._stack[-1]
        raise ValueError(f"{name} has no meaning in a file")


_CHANGES = {
    *("SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS", "BUILD", "POP", "POP_MARK"),
    *("PROTO", "FRAME", "STOP"),
}


def _slot(number: Any) -> Any:
    if number >> 32:  # Larger numbers can be chosen to share one hash.
        raise ValueError("a memo's number is out of range")
    return number
