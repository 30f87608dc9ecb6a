"""``tf.train.Example`` and ``tf.train.SequenceExample`` as dicts of arrays, and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.filesystem_api.files import Bytes

Features: TypeAlias = dict[str, NDArray[Any]]
FeatureLists: TypeAlias = dict[str, list[NDArray[Any]]]

_SCHEMA = {
    "Example": "Features features = 1",
    "SequenceExample": "Features context = 1; FeatureLists feature_lists = 2",
    "Features": "repeated Entry entries = 1",
    "Entry": "bytes name = 1; Feature value = 2",
    "FeatureLists": "repeated ListEntry entries = 1",
    "ListEntry": "bytes name = 1; FeatureList value = 2",
    "FeatureList": "repeated Feature steps = 1",
    "Feature": "BytesList bytes_list = 1; FloatList float_list = 2; Int64List int64_list = 3",
    "BytesList": "repeated bytes value = 1",
    "FloatList": "packed float value = 1",
    "Int64List": "packed int64 value = 1",
}
_DTYPES = {"bytes_list": object, "float_list": np.float32, "int64_list": np.int64}


@cache
def _message_classes() -> dict[str, Any]:
    from tensorvfs.base.protos import message_classes

    return message_classes("tensorvfs.records", _SCHEMA)


def parse_example(record: Bytes) -> dict[str, NDArray[Any]]:
    """Parse a serialized ``tf.train.Example`` into a dict of flat arrays.

    The arrays hold int64, float32 or ``bytes``. Any other record raises ``InvalidArgumentError``.
    """
    return _parse_features(_parse_message("Example", record).features)


def parse_sequence_example(record: Bytes) -> tuple[Features, FeatureLists]:
    """Parse a ``tf.train.SequenceExample``, and return its context and its feature lists.

    Each feature list has one array for each step. An Example parses as a context with no lists, and
    any other record raises ``InvalidArgumentError``.
    """
    message = _parse_message("SequenceExample", record)
    lists = _by_name(message.feature_lists)
    return _parse_features(message.context), {
        name: _parse_steps(name, feature_list.steps) for name, feature_list in lists.items()
    }


def _parse_message(kind: str, record: Bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        message = _message_classes()[kind].FromString(bytes(record))
    except DecodeError as error:
        raise InvalidArgumentError(f"not a tf.train.{kind}: it does not parse") from error
    # Most other messages parse too, and would come out empty or in part.
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        advice = " (a SequenceExample needs parse_sequence_example)" if kind == "Example" else ""
        raise InvalidArgumentError(f"not a tf.train.{kind}: it has other fields{advice}")
    return message


def _by_name(mapping: Any) -> dict[str, Any]:
    try:
        return {entry.name.decode(): entry.value for entry in mapping.entries}
    except UnicodeDecodeError as error:
        raise InvalidArgumentError("not a tf.train.Example: a name is not UTF-8") from error


def _parse_features(features: Any) -> Features:
    # TensorFlow too takes a feature that has no type as missing.
    return {
        name: array
        for name, feature in _by_name(features).items()
        if (array := _parse_feature(name, feature)) is not None
    }


def _parse_steps(name: str, steps: Iterable[Any]) -> list[NDArray[Any]]:
    """A step that has no type is empty, and keeps its place so that the lists stay aligned."""
    arrays = [_parse_feature(name, step) for step in steps]
    dtype = next((array.dtype for array in arrays if array is not None), object)
    return [np.empty(0, dtype) if array is None else array for array in arrays]


def _parse_feature(name: str, feature: Any) -> NDArray[Any] | None:
    lists = feature.ListFields()
    if len(lists) > 1:
        raise InvalidArgumentError(f"the feature {name!r} has values of several types")
    for field, values in lists:
        return np.array(values.value[:], _DTYPES[field.name])
    return None


def serialize_example(features: Mapping[str, Any]) -> bytes:
    """Return the ``tf.train.Example`` for a dict of scalars, lists or arrays, which are flattened.

    Integers and booleans become int64, floats become float32, and ``str`` becomes UTF-8.
    """
    example = _message_classes()["Example"]()
    _store_features(example.features, features)
    return bytes(example.SerializeToString())


def serialize_sequence_example(
    context: Mapping[str, Any], feature_lists: Mapping[str, Iterable[Any]]
) -> bytes:
    """Return a ``tf.train.SequenceExample``. Each step of a list is stored as a feature."""
    example = _message_classes()["SequenceExample"]()
    _store_features(example.context, context)
    example.feature_lists.SetInParent()
    for name in sorted(feature_lists):
        steps = feature_lists[name]
        if isinstance(steps, str | bytes) or not np.iterable(steps):
            raise InvalidArgumentError(f"the feature list {name!r} must be a sequence of steps")
        stored = example.feature_lists.entries.add(name=name.encode()).value
        stored.SetInParent()
        kinds = {_store_feature(stored.steps.add(), name, step) for step in steps}
        if len(kinds) > 1:  # TensorFlow could not parse it.
            raise InvalidArgumentError(f"the feature list {name!r} has steps of several types")
    return bytes(example.SerializeToString())


def _store_features(stored: Any, features: Mapping[str, Any]) -> None:
    stored.SetInParent()
    for name in sorted(features):
        _store_feature(stored.entries.add(name=name.encode()).value, name, features[name])


def _store_feature(feature: Any, name: str, value: Any) -> str:
    """Fill in a feature, and give the kind of list that it holds."""
    try:
        kind, values = _as_list(value)
        stored = getattr(feature, kind)
        stored.SetInParent()
        stored.value.extend(values)
    except (ValueError, FloatingPointError) as error:
        raise InvalidArgumentError(f"the feature {name!r}: {error}") from None
    return kind


def _as_list(value: Any) -> tuple[str, list[Any]]:
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    # Left to itself, numpy would cut trailing zeros off bytes and turn numbers beside them to text.
    array = np.asarray(value, None if hasattr(value, "dtype") else object)
    if array.dtype.kind in "OSUT":
        items = array.ravel().tolist()
        if not items and not hasattr(value, "dtype"):
            raise ValueError("an empty list has no type; give an empty array of one")
        if all(isinstance(item, str | bytes) for item in items):
            return "bytes_list", [
                item.encode() if isinstance(item, str) else item for item in items
            ]
        if all(isinstance(item, int | np.integer) for item in items):
            return "int64_list", list(map(int, items))  # protobuf refuses what is out of range.
        array = np.array(items)
    if array.dtype.kind == "u" or np.can_cast(array.dtype, np.int64):
        return "int64_list", list(map(int, array.ravel().tolist()))
    if np.can_cast(array.dtype, np.float64, "same_kind"):
        with np.errstate(over="raise"):
            return "float_list", array.astype(np.float32).ravel().tolist()
    raise ValueError("an Example holds integers, floats or bytes, and one kind to a feature")
