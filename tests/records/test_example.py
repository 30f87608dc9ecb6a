import ml_dtypes
import numpy as np
import pytest

from tensorvfs import errors
from tensorvfs.records import parse_example, read_records, serialize_example
from tests.support import shared


def as_lists(features):
    return {name: (array.dtype.name, array.tolist()) for name, array in features.items()}


@pytest.mark.parametrize(
    ("value", "dtype", "values"),
    [
        (7, "int64", [7]),
        ([True, False], "int64", [1, 0]),
        ([np.True_], "int64", [1]),
        ([-(2**63), 2**63 - 1], "int64", [-(2**63), 2**63 - 1]),
        (np.arange(4, dtype=np.uint8).reshape(2, 2), "int64", [0, 1, 2, 3]),
        (np.array([-3], ml_dtypes.int4), "int64", [-3]),
        (np.zeros(0, int), "int64", []),
        ([1, 0.5], "float32", [1, 0.5]),
        (np.array([np.inf], ml_dtypes.bfloat16), "float32", [np.inf]),
        (b"zeros\0\0", "object", [b"zeros\0\0"]),
        (bytearray(b"ab"), "object", [b"ab"]),
        (["é", b"\xff\0"], "object", ["é".encode(), b"\xff\0"]),
        (np.array(["a", "bc"]), "object", [b"a", b"bc"]),
        (np.zeros(0, object), "object", []),
    ],
)
def test_round_trip(value, dtype, values):
    assert as_lists(parse_example(serialize_example({"é": value}))) == {"é": (dtype, values)}


@pytest.mark.parametrize(
    "value", [[], 2**63, np.uint64(2**63), 1j, None, ["a", 1], [[1], [2, 3]], {"a": 1}, 1e300]
)
def test_a_value_that_does_not_fit_is_refused_by_name(value):
    with pytest.raises(errors.InvalidArgumentError, match="'label'"):
        serialize_example({"label": value})


def test_tensorflow_agrees_both_ways(tf):
    features = {"a": [1, -2], "b": [0.25], "c": [b"x", b""], "d": np.zeros(0, np.float32)}
    theirs = tf.train.Example()
    for name, kind in zip("abcd", ["int64", "float", "bytes", "float"], strict=True):
        getattr(theirs.features.feature[name], f"{kind}_list").value.extend(features[name])
    assert tf.train.Example.FromString(serialize_example(features)) == theirs
    assert serialize_example(parse_example(theirs.SerializeToString())) == serialize_example(
        features
    )


@pytest.mark.parametrize(("folder", "expected"), shared.cases("tfrecord"))
def test_real_examples_match_tensorflow_and_other_messages_are_refused(tf, folder, expected):
    for record in list(read_records(folder / expected["open"]))[:3]:
        if folder.name in ("rec-deepconsensus-gzip", "rec-lingvo-wmt"):
            theirs = tf.train.Example.FromString(record).features.feature
            assert {name: array.tolist() for name, array in parse_example(record).items()} == {
                name: list(getattr(feature, feature.WhichOneof("kind")).value)
                for name, feature in theirs.items()
            }
        else:
            with pytest.raises(errors.InvalidArgumentError, match=r"not a tf\.train\.Example"):
                parse_example(record)


def test_a_sequence_example_is_not_passed_off_as_its_context(tf):
    sequence = tf.train.SequenceExample()
    sequence.context.feature["id"].int64_list.value.append(1)
    sequence.feature_lists.feature_list["frames"].feature.add()
    with pytest.raises(errors.InvalidArgumentError, match="other fields"):
        parse_example(sequence.SerializeToString())
