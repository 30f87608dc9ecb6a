"""``tvfs plugins``. Its verdicts on broken plugins are tested with the conformance suite."""

import json

import pytest
from click.testing import CliRunner

from tensorvfs.cli.main import tvfs
from tests.support.minimal_plugins import PutFilesystem, ReadOnlyFilesystem


def run(*arguments):
    return CliRunner().invoke(tvfs, ["plugins", *map(str, arguments)], catch_exceptions=False)


def test_the_list_shows_each_scheme_and_why_one_failed(serve, config):
    def broken(options):
        raise RuntimeError("no licence \x1b[2J")

    for factory in (PutFilesystem, ReadOnlyFilesystem, broken):
        serve(factory)
    config("plugins = ['gone.py']\n[models]\nwraps = 'memory://m'\nlayers = ['read_only']")
    result = run()
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in result.stdout.splitlines()}
    assert rows["memory"].startswith("built-in 0.") and "atomic_transactions" in rows["memory"]
    assert rows["served1"].endswith("PutFilesystem) - atomic_put")
    assert rows["served2"].endswith("read-only")
    assert rows["served3"].endswith("failed to load")
    assert rows["models"].startswith("config file (read_only of memory://m)")
    assert r"RuntimeError: no licence \x1b[2J" in result.stderr
    assert "gone.py" in result.stderr
    schemes = {each["scheme"]: each for each in json.loads(run("--json").stdout)["schemes"]}
    assert schemes["served1"]["guarantees"] == ["atomic_put"]
    assert "no licence" in schemes["served3"]["error"]


def test_a_check_leaves_the_folder_as_it_was(tmp_path):
    (tmp_path / "mine").write_text("content")
    for flags, ending in (([], "0 broken."), (["--read-only"], "0 broken in a read-only run.")):
        result = run("check", tmp_path, *flags)
        assert (result.exit_code, result.stdout.rstrip().endswith(ending)) == (0, True)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_check_with_nothing_to_read_is_no_pass(serve):
    result = run("check", serve(ReadOnlyFilesystem))
    assert (result.exit_code, "no file" in result.stderr) == (3, True)


@pytest.mark.parametrize("name", ["My FS", "../up", "3d", "s3", "taken"])
def test_new_refuses_a_bad_name_and_overwrites_nothing(tmp_path, name):
    (tmp_path / "tensorvfs-taken").mkdir()
    result = run("new", name, "--into", tmp_path)
    assert (result.exit_code, name in result.stderr) == (1, True)
    assert [path.name for path in tmp_path.rglob("*")] == ["tensorvfs-taken"]
