"""A script can tell "no" from "could not find out", and --json is JSON whatever happens."""

import json
import random

import pytest

import tensorvfs as tv
from tensorvfs.base.secrets import hide_secrets
from tensorvfs.filesystem_api import Filesystem

QUESTIONS = [
    "stat {}",
    "ckpt latest {}",
    "ckpt verify {}",
    "ckpt stats {}",
    "ckpt diff {0} {0}",
    "records verify {}",
]


@pytest.fixture
def failing():
    """Serves failing://, in which every call raises the error that the test sets."""

    class Failing(Filesystem):
        error = tv.errors.PermissionDeniedError("not for you")

        def fail(self, *_, **__):
            raise self.error

        stat = get_children = new_random_access_file = fail

    tv.register_filesystem("failing", Failing)
    yield Failing
    tv.unregister_filesystem("failing")


@pytest.mark.parametrize("command", QUESTIONS)
@pytest.mark.parametrize("error", [PermissionError(), ConnectionError(), KeyError("a bug")])
def test_a_question_without_an_answer_exits_with_3(tvfs, failing, command, error):
    failing.error = error
    result = tvfs(*command.format("failing://a/b").split(), "--json", status=3)
    assert result.json == [] or result.json["ok"] is False
    assert "failing://a" in result.stderr


@pytest.mark.parametrize("command", ["stat {}/missing", "stat {}/file/below", "ckpt latest {}"])
def test_no_exits_with_1(tvfs, tmp_path, command):
    (tmp_path / "file").touch()
    assert hasattr(tvfs(*command.format(tmp_path).split(), "--json", status=1), "json")


def test_one_unknown_makes_the_whole_answer_unknown(tvfs, failing, tmp_path):
    tvfs("stat", tmp_path / "missing", "failing://a", status=3)


def test_a_plugin_that_does_not_load_is_no_answer(tvfs, tmp_path):
    result = tvfs("--plugin", tmp_path / "missing.py", "stat", "--json", tmp_path, status=3)
    assert "missing.py" in result.json["message"]


@pytest.mark.parametrize("command", ["ckpt ls", "records count", "ckpt gc"])
def test_another_command_fails_with_1_and_names_no_internal_operation(tvfs, failing, command):
    result = tvfs(*command.split(), "failing://a/b", "--json", status=1)
    assert result.json["error"] == "PermissionDeniedError"
    assert result.stderr.startswith("tvfs: error: failing://a")


def test_json_stays_json_when_its_secrets_are_hidden():
    pieces = [
        "https://",
        "s3://",
        "me:",
        "@",
        "?",
        "&",
        "sig=",
        '"',
        "\\",
        "/",
        ":",
        "é",
        "\n",
        " ",
    ]
    choose = random.Random(0).choices
    for _ in range(5000):
        first, second, third = ("".join(choose(pieces, k=8)) for _ in range(3))
        shown = json.loads(hide_secrets(json.dumps({first: [second, third]})))
        assert [len(each) for each in shown.values()] == [2]


@pytest.mark.parametrize("command", ["stat", "ckpt latest"])
def test_a_mistyped_bucket_is_no_answer(tvfs, s3_root, command):
    tvfs(*command.split(), f"{s3_root}/missing", status=1)
    assert "does not exist" in tvfs(*command.split(), "s3://mistyped/run", status=3).stderr
    tvfs(*command.split(), "s3://mistyped/*", status=3)


def test_a_missing_config_file_is_no_answer(tvfs, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORVFS_CONFIG", str(tmp_path / "gone.toml"))
    assert "gone.toml" in tvfs("stat", "s3://bucket/a", status=3).stderr


def test_wrong_usage_prints_json_too(tvfs):
    assert "Missing argument" in tvfs("ckpt", "verify", "--json", status=2).json["message"]
