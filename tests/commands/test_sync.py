import os
import time

import pytest

from tensorvfs import gfile, metrics
from tests.files.support import contents, hooked, make

TREE = {"a": b"A", "d/b": b"B", "d/e/c": b"", "empty/": None}


@pytest.fixture
def source(tmp_path):
    make(f"{tmp_path}/source", TREE)
    return f"{tmp_path}/source"


def backdate(folder):
    for directory, _, names in os.walk(folder):
        for name in names:
            os.utime(f"{directory}/{name}", (time.time() - 100,) * 2)


def names(report, action):
    return [each["uri"].rpartition("/")[2] for each in report.json[action]]


def test_a_second_run_does_only_what_is_left(tvfs, source, root):
    backdate(source)
    assert names(tvfs("sync", source, f"{root}/t", "--json"), "copied") == ["a", "b", "c"]
    before = metrics.get("bytes_read")
    assert tvfs("sync", source, f"{root}/t/").lines == ["Nothing to do; 3 files skipped"]
    assert metrics.get("bytes_read") == before

    make(source, {"a": b"Z", "new": b"N"})  # The same size, within a second of its copy.
    assert names(tvfs("sync", source, f"{root}/t", "--json"), "copied") == ["a", "new"]
    assert names(tvfs("sync", source, f"{root}/t", "--json"), "copied") == []
    assert contents(f"{root}/t") == TREE | {"a": b"Z", "new": b"N"}


def test_downwards(tvfs, root, tmp_path):
    make(root, TREE)
    tvfs("sync", root, tmp_path / "t")
    assert names(tvfs("sync", root, tmp_path / "t", "--json"), "copied") == []
    make(root, {"a": b"Z"})
    assert names(tvfs("sync", root, tmp_path / "t", "--json"), "copied") == ["a"]
    assert contents(f"{tmp_path}/t") == TREE | {"a": b"Z"}


def test_checksum_sees_what_times_hide(tvfs, source, root):
    tvfs("sync", source, root)
    make(source, {"a": b"Z"})
    backdate(source)
    os.utime(f"{source}/d/b", (time.time() + 100,) * 2)
    for options in (["--dry-run"], []):
        assert names(tvfs("sync", "--checksum", source, root, "--json", *options), "copied") == [
            "a"
        ]
    assert contents(root) == TREE | {"a": b"Z"}


def test_delete_spares_what_is_excluded(tvfs, source, root):
    make(source, {"skip.tmp": b""})
    spared = {"old/keep.tmp": b"K"}
    extra = {"x": b"", "old/y": b"", "gone/deep/z": b"", "gone/nothing/": None, "empty/w": b""}
    make(root, spared | extra)
    command = ["sync", source, root, "--exclude", "*.tmp"]
    assert f"would delete {root}/x" in tvfs(*command, "--delete", "--dry-run").lines
    assert contents(root) == spared | extra
    tvfs(*command)
    assert contents(root).items() >= extra.items()
    tvfs(*command, "--delete")
    assert contents(root) == TREE | spared
    assert tvfs(*command, "--delete").stdout.startswith("Nothing to do")


def test_files_and_folders_swap_only_with_delete(tvfs, source, root):
    make(root, {"a/inner": b"", "d": b""})
    assert "--delete would replace it" in tvfs("sync", source, root, status=1).stderr
    assert contents(root) == {"a/inner": b"", "d": b"", "empty/": None}
    tvfs("sync", source, root, "--delete")
    assert contents(root) == TREE


@pytest.mark.parametrize(
    ("operation", "name"), [("scan", "d"), ("scan", "source"), ("open_listed_file", "b")]
)
def test_nothing_is_deleted_after_a_failure(tvfs, source, root, operation, name):
    precious = {"d/precious": b"P", "extra": b"E"}
    make(root, precious)

    def deny(asked, path):
        if (asked, os.path.basename(path)) == (operation, name):
            raise PermissionError("denied")

    with hooked(deny, "/") as view:
        assert "denied" in tvfs("sync", view(source), root, "--delete", status=1).stderr
    found = contents(root)
    assert found.items() >= precious.items()
    assert ("a" in found) == (name != "source")


def test_refusals(tvfs, root):
    make(root, {"d/a": b"A"})
    for source, target, reason in [
        ("missing", "d", "missing"),
        ("d/a", "e", "use cp"),
        ("d", "d/", "the same"),
        ("d", "d/inner", "into itself"),
        ("d", "", "delete the source"),
    ]:
        result = tvfs("sync", "--delete", f"{root}/{source}", f"{root}/{target}", status=1)
        assert reason in result.stderr
    assert contents(root) == {"d/a": b"A"}


def test_a_link_in_the_target_is_replaced_and_never_entered(tvfs, source, local_root):
    make(local_root, {"outside/precious": b"P", "t/": None})
    for name in ("d", "extra"):
        os.symlink("../outside", f"{local_root}/t/{name}")
    tvfs("sync", source, f"{local_root}/t", "--delete")
    assert sorted(os.listdir(f"{local_root}/t")) == ["a", "d", "empty"]
    assert contents(f"{local_root}/outside") == {"precious": b"P"}
    assert contents(f"{local_root}/t") == TREE
    assert names(tvfs("sync", source, f"{local_root}/t", "--json"), "copied") == []


@pytest.mark.parametrize("source", [{}, {"lost+found/": None}, {"a.tmp": b""}])
def test_a_source_without_files_does_not_empty_the_target(tvfs, tmp_path, memory_root, source):
    make(str(tmp_path), source)
    make(memory_root, files := {"a": b"1", "b/c": b"2"})
    command = ("sync", tmp_path, memory_root, "--delete", "--exclude", "*.tmp")
    for flags in ([], ["--dry-run"], ["--max-delete", 1]):
        assert "pass --max-delete 2" in tvfs(*command, *flags, status=1).stderr
        assert contents(memory_root) == files
    tvfs(*command, "--max-delete", 2)
    assert not gfile.exists(f"{memory_root}/a")


def test_past_max_delete_nothing_changes(tvfs, tmp_path, memory_root):
    make(str(tmp_path), new := {"a": b"new", "b": b"a file now"})
    make(memory_root, old := {"a": b"old", "b/c": b"2", "d": b"3"})
    assert (
        "needs --delete" in tvfs("sync", tmp_path, memory_root, "--max-delete=2", status=1).stderr
    )
    tvfs("sync", tmp_path, memory_root, "--delete", "--max-delete=1", status=1)
    assert contents(memory_root) == old
    tvfs("sync", tmp_path, memory_root, "--delete", "--max-delete=2")
    assert contents(memory_root) == new


BACKUP = {".DS_Store": b"x", "train.log": b"line\n" * 4, "a/w": bytes(500), "b/w": bytes(500)}


@pytest.mark.parametrize("stray", [".DS_Store", "lost+found/#12", "README", "train.log"])
def test_a_stray_file_does_not_make_a_mount_point_a_source(tvfs, tmp_path, memory_root, stray):
    make(str(tmp_path), {stray: b"line\n" if stray in BACKUP else bytes(6000)})
    make(memory_root, BACKUP)
    count = len(BACKUP.keys() - {stray})
    command = ("sync", tmp_path, memory_root, "--delete")
    assert f"pass --max-delete {count}" in tvfs(*command, status=1).stderr
    assert contents(memory_root) == BACKUP
    tvfs(*command, "--max-delete", count)
    assert contents(memory_root).keys() == {stray}


def test_nor_does_a_log_beside_the_only_model(tvfs, tmp_path, memory_root):
    make(str(tmp_path), {"train.log": b"1"})
    make(memory_root, {"train.log": b"0", "model.pt": bytes(100)})
    assert "not mounted" in tvfs("sync", tmp_path, memory_root, "--delete", status=1).stderr


@pytest.mark.parametrize(
    "strays", [{}, {"disk/.keep": bytes(999)}, {"disk/lost+found/1": b""}, {"disk/run/log": b"1"}]
)
def test_nor_does_a_subfolder_that_is_not_mounted(tvfs, tmp_path, memory_root, strays):
    kept = {"code/train.py": bytes(100), "other/model.pt": bytes(100)}
    make(str(tmp_path), kept | strays)
    (tmp_path / "disk").mkdir(exist_ok=True)
    make(memory_root, backup := kept | {"disk/run/model.pt": bytes(100)})
    refusal = tvfs("sync", tmp_path, memory_root, "--delete", status=1).stderr
    assert f"{tmp_path / 'disk'}" in refusal and "not mounted" in refusal
    assert contents(memory_root) == backup
    tvfs("sync", tmp_path, memory_root, "--delete", "--max-delete", "1")
    assert contents(memory_root) == kept | (strays or {"disk/": None})


def test_a_step_may_keep_its_log_when_its_weights_are_pruned(tvfs, tmp_path, memory_root):
    make(memory_root, {"run/step-1/log": b"1", "run/step-1/model.pt": bytes(100)})
    make(str(tmp_path), now := {"run/step-1/log": b"1", "run/step-2/model.pt": bytes(100)})
    tvfs("sync", tmp_path, memory_root, "--delete")
    assert contents(memory_root) == now


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["step-90/state", "step-95/state", "step-99/state"], ["step-100/state"]),
        (["first.pt"], ["best.pt"]),
        (["notes", "draft", "sketch"], ["notes"]),
    ],
)
def test_an_ordinary_mirror_needs_no_limit(tvfs, tmp_path, memory_root, old, new):
    make(memory_root, dict.fromkeys(old, b"old"))
    make(str(tmp_path), files := dict.fromkeys(new, b"new"))
    tvfs("sync", tmp_path, memory_root, "--delete")
    assert contents(memory_root) == files


@pytest.mark.parametrize("name", ["latest", "model.safetensors", "m.index"])
def test_a_link_to_nothing_is_called_that(tvfs, tmp_path, memory_root, name):
    make(str(tmp_path), {"a": b"1"})
    make(memory_root, files := {"a": b"1", "b": b"2"})
    (tmp_path / name).symlink_to("gone")
    result = tvfs("sync", tmp_path, memory_root, "--delete", status=1)
    warning, error, _ = result.stderr.splitlines()
    assert f"{name} is a link to nothing" in warning and "it is a link to nothing" in error
    assert contents(memory_root) == files and "Nothing to do" not in result.stdout
    tvfs("sync", tmp_path, memory_root, "--delete", "--exclude", name)
