"""Reads a pickle as inert data. Nothing that it names is imported, and nothing is called.

Python's own unpickler, even with `find_class` replaced, allocates whatever a file asks for.
"""

import io
import pickletools
from dataclasses import dataclass, field
from typing import Any

MAX_STEPS = 1_000_000  # a tensor takes about 30


@dataclass(frozen=True)
class Name:
    """A class or function, by its dotted name."""

    text: str


@dataclass(eq=False, repr=False)
class Call:
    """An object that unpickling would have built, and then filled with `items`."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False)
class External:
    """A reference to data outside the pickle: for torch, a storage."""

    id: Any


@dataclass(frozen=True)
class Pickled:
    value: Any
    externals: tuple[External, ...]


class TooLong(ValueError):
    pass


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")
_LITERAL_STEPS = {
    step.name
    for step in pickletools.opcodes
    if step.name.rstrip("1248").endswith(_LITERALS)  # not LONG_BINPUT
}
_DICTS = ("collections.OrderedDict", "collections.defaultdict", "builtins.dict")


def read_pickle(stream: io.BytesIO) -> Pickled:
    """The next pickle in `stream`. Raises ValueError if it is malformed."""
    try:
        return _interpret(stream)
    except (IndexError, KeyError, TypeError, OverflowError, DeprecationWarning) as error:
        raise ValueError("its steps do not fit together") from error


def _interpret(stream: io.BytesIO) -> Pickled:
    stack: list[Any] = []
    frames: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    externals: list[External] = []
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        step = opcode.name
        if count > MAX_STEPS:
            raise TooLong
        if step in _LITERAL_STEPS:
            stack.append(argument)
        elif step in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif step in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[argument])
        elif step == "MARK":
            frames.append(stack)
            stack = []
        elif pickletools.markobject in opcode.stack_before:
            marked, stack = stack, frames.pop()
            _gather(step, marked, stack)
        elif step == "BINPERSID":
            externals.append(External(stack.pop()))
            stack.append(externals[-1])
        elif step == "STOP":
            break
        else:
            _apply(step, argument, stack)
    return Pickled(stack.pop(), tuple(externals))


def _gather(step: str, marked: list[Any], stack: list[Any]) -> None:
    if step == "TUPLE":
        stack.append(tuple(marked))
    elif step in ("LIST", "FROZENSET"):
        stack.append(marked)
    elif step in ("APPENDS", "ADDITEMS"):
        if isinstance(stack[-1], list):
            stack[-1].extend(marked)
    elif step in ("DICT", "SETITEMS"):
        if step == "DICT":
            stack.append({})
        items = stack[-1].items if isinstance(stack[-1], Call) else stack[-1]
        for key, value in zip(marked[::2], marked[1::2], strict=True):
            # A call is hashed by identity. Hashing anything else could take any time or stack.
            items[key if isinstance(key, str | Call) else object()] = value
    elif step != "POP_MARK":
        raise ValueError(f"it uses the step {step}")


def _apply(step: str, argument: Any, stack: list[Any]) -> None:
    if step in _CONSTANTS:
        stack.append(_CONSTANTS[step])
    elif step in ("TUPLE1", "TUPLE2", "TUPLE3"):
        stack.append(tuple([stack.pop() for _ in range(int(step[-1]))][::-1]))
    elif step in ("EMPTY_DICT", "EMPTY_LIST", "EMPTY_SET"):
        stack.append({} if step == "EMPTY_DICT" else [])
    elif step == "GLOBAL":
        stack.append(Name(argument.replace(" ", ".")))
    elif step == "STACK_GLOBAL":
        name = stack.pop()
        stack.append(Name(".".join((stack.pop(), name))))
    elif step in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        if step == "NEWOBJ_EX":
            stack.pop()
        arguments, callee = stack.pop(), stack.pop()
        match callee:  # torch's older format keeps a module's class outside, with its source
            case Name(name) | External(("module", Name(name), *_)):
                pass
            case _:
                name = "Python"
        if not isinstance(arguments, tuple):
            raise ValueError("a call has no arguments")
        stack.append({} if name in _DICTS else Call(name, arguments))
    elif step == "BUILD":
        state = stack.pop()
        if isinstance(stack[-1], Call):
            stack[-1].state = state
    elif step == "APPEND":
        _gather("APPENDS", [stack.pop()], stack)
    elif step == "SETITEM":
        _gather("SETITEMS", [stack.pop(), stack.pop()][::-1], stack)
    elif step == "POP":
        stack.pop()
    elif step == "DUP":
        stack.append(stack[-1])
    elif step not in ("PROTO", "FRAME"):
        raise ValueError(f"it uses the step {step}")
