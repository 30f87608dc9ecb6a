import json

import pytest
from click.testing import CliRunner

from tensorvfs.cli.main import tvfs
from tensorvfs.records import serialize_example, serialize_sequence_example
from tests.records.support import COMPRESSORS, framed
from tests.support import command
from tests.support.stores import write


def records(*arguments, status=0):
    result = CliRunner().invoke(tvfs, ["records", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("./good-0", framed([b"a"] * 10))
    write("./good-1", COMPRESSORS["GZIP"](framed([b"\xff", b"c"])))
    write("./bad", framed([b"a", b"b", b"c", b"d"]).replace(b"b", b"B")[:-1])


def test_count(folder):
    assert records("count", "good-0").stdout == "10\n"
    assert records("count", "good-*").stdout == "10  good-0\n 2  good-1\n12  total\n"
    assert json.loads(records("count", "--json", "good-1").stdout) == {
        "records": 2,
        "files": [{"uri": "good-1", "records": 2}],
    }
    assert "bad: record 1 at offset 17" in records("count", "bad", status=1).stderr
    assert "missing*" in records("count", "missing*", status=1).stderr


def test_salvage_warns_on_standard_error(folder):
    result = command.tvfs("records", "count", "--salvage", "bad", check=0)
    assert result.stdout == "2\n"
    assert result.stderr.count("tvfs: warning: bad: skipped record") == 2


def test_verify_lists_every_fault_of_every_file(folder):
    assert records("verify", "good-1").stdout == "good-1: ok, 2 records, GZIP\n"
    assert records("verify", "bad", "good-0", status=1).stdout.splitlines() == [
        "bad: DAMAGED, 2 good records, 2 faults",
        "  record 1 at offset 17: its data fails the checksum",
        "  record 3 at offset 51: the file is cut off 16 bytes into it",
        "good-0: ok, 10 records",
    ]
    (report,) = json.loads(records("verify", "--json", "bad", status=1).stdout)
    assert [(each["record"], each["offset"]) for each in report["damage"]] == [(1, 17), (3, 51)]


def test_verify_cuts_a_long_list_short(folder):
    write("./worse", framed([b"b"] * 150).replace(b"b", b"B"))
    lines = records("verify", "worse", status=1).stdout.splitlines()
    assert (len(lines), lines[-1]) == (102, "  and 50 more")


def test_cat_prints_examples_as_json_that_is_safe_in_a_terminal(root):
    examples = [{"x": [0.1, float("nan")], "id": 7, "text": ["é", b"\xff"]}, {"t": "\x1b[2J\u202e"}]
    write(f"{root}/file", framed(map(serialize_example, examples)))
    assert records("cat", f"{root}/file").stdout.splitlines() == [
        '{"id": [7], "text": ["é", {"base64": "/w=="}], "x": [0.1, "nan"]}',
        r'{"t": ["\u001b[2J\u202e"]}',
    ]


def test_cat_prints_other_records_on_request(folder):
    assert "record 0: not a tf.train.Example" in records("cat", "good-1", status=1).stderr
    assert records("cat", "--format", "base64", "good-1").stdout == "/w==\nYw==\n"
    assert records("cat", "--format", "raw", "-n", "3", "good-1", "bad").stdout_bytes == b"\xffca"


def test_cat_shows_sequence_examples(folder):
    sequence = serialize_sequence_example({"query": "a"}, {"clicks": [1, [0, 2]]})
    write("./mixed", framed([sequence, serialize_example({"query": "b"})]))
    shown = {"context": {"query": ["a"]}, "feature_lists": {"clicks": [[1], [0, 2]]}}
    lines = records("cat", "mixed").stdout.splitlines()
    assert list(map(json.loads, lines)) == [shown, {"query": ["b"]}]


def test_verify_has_no_answer_for_another_kind_of_file_or_for_no_records(folder):
    write("./pointer", b"version https://git-lfs.github.com/spec/v1\n")
    write("./empty", b"")
    said = records("verify", "pointer", "good-0", status=3).stdout
    assert "Git LFS pointer" in said and "DAMAGED" not in said
    assert records("verify", "empty", status=3).stdout == "empty: empty\n"
    records("verify", "empty", "good-0")
    records("verify", "pointer", "bad", status=1)
