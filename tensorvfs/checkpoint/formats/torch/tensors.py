"""What a pickle's storages, and its calls of PyTorch's and numpy's rebuilders, stand for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tensorvfs.checkpoint.formats.torch.pickles import Global, OldString, Record
from tensorvfs.checkpoint.model.arrays import Array, swap_bytes
from tensorvfs.checkpoint.model.boxes import Shape
from tensorvfs.checkpoint.model.chunks import Chunk, Codec, Spec
from tensorvfs.checkpoint.model.dtypes import DType, dtype_named, name_of_code
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.filesystem_api.files import Bytes

_STORAGES = {
    "DoubleStorage": ("float64", 8),
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "UntypedStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
    "ComplexDoubleStorage": ("complex128", 16),
    "ComplexFloatStorage": ("complex64", 8),
    "QInt8Storage": ("qint8", 1),
    "QInt32Storage": ("qint32", 4),
    "QUInt8Storage": ("quint8", 1),
    "QUInt4x2Storage": ("quint4x2", 1),
    "QUInt2x4Storage": ("quint2x4", 1),
}
_WRAPPERS = {
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_parameter_v2",
    "_rebuild_device_tensor_from_cpu_tensor",
    "Parameter",
    "Variable",
}
_MOST_WRAPPERS = 8
_MOST_ARGUMENTS = 8
_MOST_AXES = 255


_Content: TypeAlias = bytes | bytearray | str


@dataclass(frozen=True, slots=True)
class Storage:
    key: str
    dtype: str
    size: int
    """In bytes, as is ``start``."""
    start: int = 0
    """The oldest files have views of storages."""


@dataclass(frozen=True, slots=True)
class View:
    """A tensor that can be read. Its offset and strides count elements."""

    storage: Storage
    dtype: str
    offset: int
    shape: Shape
    strides: Shape
    is_conjugate: bool = False
    is_negative: bool = False


@dataclass(frozen=True, slots=True)
class Unreadable:
    form: str
    shape: Shape = ()


def storage_of(persistent_id: Any) -> Storage | Global:
    """Return a storage, or a module's class, which the legacy layout stores with its source."""
    match persistent_id:
        case ("module", Global() as module, *_):
            return module
        case ("storage", Global(_, kind), str() | int() as key, _, int(count), *_):
            if kind not in _STORAGES:
                raise Malformed(f"it has a storage of the unknown class {kind[:100]!r}")
            dtype, width = _STORAGES[kind]
            storage = Storage(str(key), dtype, _count(count) * width)
            match persistent_id[5:7]:
                case [] | [None]:
                    return storage
                case [(_, int(start), _)]:
                    return replace(storage, start=_count(start) * width)
    raise Malformed("its pickle refers to something that is no storage")


def tensor_of(record: Record) -> View | Unreadable | None:
    """Return the tensor that a call would make, if it would make one."""
    maker, arguments, state, is_wrapped = record.maker, record.arguments, record.state, False
    for _ in range(_MOST_WRAPPERS):
        name = _name_in("torch", maker)
        match arguments or state:  # Before PyTorch 0.4, a parameter's tensor was in its state.
            case (Record() as inner, *_) if name in _WRAPPERS:
                maker, arguments, state = inner.maker, inner.arguments, None
            case (function, _, tuple(inner_arguments), _) if name.startswith("_rebuild_from_type"):
                maker, arguments = function, inner_arguments
            case _:
                break
        is_wrapped = True
    arguments = arguments[:_MOST_ARGUMENTS]
    if name.startswith("_rebuild") or is_wrapped or Storage in map(type, arguments):
        return _rebuilt(maker, arguments)
    return None


def _rebuilt(maker: object, arguments: tuple[Any, ...]) -> View | Unreadable:
    match _name_in("torch", maker), arguments:
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (Storage() as storage, _, _, _, *rest):
            return _view(storage.dtype, arguments, rest[2:])
        case "_rebuild_tensor_v3", (Storage(), _, _, _, _, _, Global(_, dtype), *flags):
            return _view(dtype[:100], arguments, flags)
        case "_rebuild_qtensor", (Storage() as storage, _, shape, *_):
            return Unreadable(f"quantized {storage.dtype}", counts(shape))
        case "_rebuild_sparse_tensor", (
            _,
            (_, _, shape) | (_, _, shape, bool() | None) | (_, _, _, shape),
        ):
            return Unreadable("sparse tensor", counts(shape))
        case "_rebuild_meta_tensor_no_storage", (_, shape, *_):
            return Unreadable("meta tensor", counts(shape))
        case "_rebuild_wrapper_subclass", (Global(_, subclass), _, shape, *_):
            return Unreadable(f"tensor subclass {subclass[:100]}", counts(shape))
        case "_rebuild_nested_tensor", _:
            return Unreadable("nested tensor")
    return Unreadable(f"made by {maker.name[:100] if isinstance(maker, Global) else 'a call'}")


def _view(dtype: str, arguments: tuple[Any, ...], metadata: list[Any]) -> View | Unreadable:
    storage, offset, shape, strides = arguments[:4]
    offset, shape, strides = _count(offset), counts(shape), counts(strides)
    if len(shape) != len(strides):
        raise Malformed("a tensor's shape and strides differ in length")
    flags = metadata[0].pairs[:8] if metadata and type(metadata[0]) is Record else []
    if any(flag not in ("conj", "neg") for flag, _ in flags):
        return Unreadable("tensor with an unknown flag", shape)
    chosen = [flag for flag, is_set in flags if is_set]
    return View(storage, dtype, offset, shape, strides, "conj" in chosen, "neg" in chosen)


def _name_in(package: str, maker: object) -> str:
    """Return the name of a class or function of that package, or else the empty one."""
    if isinstance(maker, Global) and maker.module[: len(package) + 1].rstrip(".") == package:
        return maker.name
    return ""


def counts(values: Any) -> Shape:
    if isinstance(values, Record) and values.arguments:  # torch.Size
        values = values.arguments[0]
    if not isinstance(values, tuple | list) or len(values) > _MOST_AXES:
        raise Malformed(f"a tensor's shape or strides are not a list of up to {_MOST_AXES} counts")
    return tuple(map(_count, values))


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise Malformed("a tensor has a size, stride or offset that is not a count")
    return value


class PickledArray(Codec):
    """An array of numbers whose bytes lie in the pickle, and so were read with the index."""

    def __init__(self, spec: Spec, content: _Content, axes: Shape, is_big_endian: bool) -> None:
        self.spec, self.expansion = spec, len(content) + 1
        self._content, self._is_big_endian = content, is_big_endian
        self._axes = axes
        """The axes in the order in which they are stored."""

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        yield self.values()

    def values(self) -> Array:
        """Return a new flat array, in C order."""
        import numpy as np

        (dtype, shape), content = self.spec, self._content
        try:
            content = content.encode("latin-1") if isinstance(content, str) else content
            array = np.frombuffer(content, dtype.dtype).reshape([shape[n] for n in self._axes])
        except ValueError as error:
            raise Malformed(f"is not a sound numpy array: {error}") from error
        array = array.transpose(list(map(self._axes.index, range(array.ndim)))).flatten()
        if self._is_big_endian:
            swap_bytes(array)
        return array


def array_of(record: Record) -> PickledArray | None:
    """Return the array that a call would make, if it would make one of numbers."""
    match _name_in("numpy", record.maker), record.arguments, record.state:
        case "_reconstruct", _, (*_, shape, dtype, is_fortran, content):
            return _array(content, dtype, shape, "F" if is_fortran else "C")
        case "_frombuffer", (content, dtype, shape, "C" | "F" as order, *_), _:
            return _array(content, dtype, shape, order)
        case "_frombuffer", (content, dtype, shape, "K", order), _:
            stored, order = counts(shape), counts(order)
            if sorted(order) == list(range(len(stored))):
                axes = tuple(map(order.index, range(len(order))))
                return _array(content, dtype, [stored[n] for n in order], axes)
    return None


def scalar_of(record: Record) -> Any:
    """Return the Python number for a call that would make a numpy scalar, or else None."""
    match _name_in("numpy", record.maker), record.arguments:
        case "scalar", (dtype, content) if array := _array(content, dtype, (), "C"):
            return array.values().item()
    return None


def content_of(value: Any) -> _Content | None:
    """Return pickled bytes. Old protocols spell them as Latin-1 text, which is left as it is."""
    match value:
        case OldString():
            return value.stored
        case bytes() | bytearray() | str():
            return value
        case Record(maker=Global("_codecs", "encode"), arguments=(str(text), "latin1")):
            return text
        case Record(maker=Global("__builtin__" | "builtins", "bytes"), arguments=()):
            return b""
    return None


def _array(content: Any, dtype: Any, shape: Any, order: str | Shape) -> PickledArray | None:
    if not isinstance(dtype, Record) or (element := _number_type(dtype)) is None:
        return None
    spec, content = Spec(element, counts(shape)), content_of(content)
    if content is None or len(content) != element.size * math.prod(spec.shape):
        raise Malformed("a numpy array's bytes do not fit its shape")
    if isinstance(order, str):
        order = tuple(range(len(spec.shape)))[:: -1 if order == "F" else 1]
    is_big_endian = isinstance(dtype.state, tuple) and dtype.state[1:2] == (">",)
    return PickledArray(spec, content, order, is_big_endian)


def _number_type(record: Record) -> DType | None:
    match _name_in("numpy", record.maker), record.arguments[:1]:
        case "dtype", (str(code),):
            name = name_of_code(code) or ""
        case "dtype", (Global("ml_dtypes", name),):
            pass
        case _:
            return None
    return dtype if (dtype := dtype_named(name[:100])).size else None
