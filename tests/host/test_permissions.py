"""What takes the place of a private file is private too, from its first moment."""

import os
import struct
import sys
from pathlib import Path

import pytest

import tensorvfs as tv
from tensorvfs.base.threads import Job
from tensorvfs.filesystem_api import CopyDetails, paths
from tensorvfs.filesystem_api.permissions import no_wider_than

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these need modes and access lists")

ACL = "system.posix_acl_access"
STRANGER = 4242


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield tv.resolve(".")[0]
    os.umask(before)


def make(name, permissions):
    Path(name).write_text(name)
    os.chmod(name, permissions)


def mode(name):
    return os.stat(name).st_mode & 0o777


def access_list(stranger, group):
    """The kernel's form: the owner, one more user, the group, the mask and others."""
    entries = [(1, 6, -1), (2, stranger, STRANGER), (4, group, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)


def set_access_list(name, entries, kind=ACL):
    try:
        os.setxattr(name, kind, entries)
    except OSError:
        pytest.skip("Here the disk has no access lists.")


def by_atomic_file(disk, target):
    disk.new_atomic_file(target).close()


def by_resumable_copy(disk, target):
    disk.start_copy(target, CopyDetails(on_token=lambda _: None)).close()


def by_copy(disk, target):
    make("public", 0o644)
    disk.copy_file("public", target)


def by_staging_file(disk, target):
    disk.new_writable_file(staging := paths.staging_path(target)).close()
    disk.rename_file(staging, target)


def by_link(disk, target):
    make("public", 0o644)
    disk.link_file("public", target)
    assert mode("public") == 0o644


REPLACEMENTS = [by_atomic_file, by_resumable_copy, by_copy, by_staging_file]


@pytest.mark.parametrize("replace", REPLACEMENTS)
@pytest.mark.parametrize("old", [0o600, 0o640, 0o604])
def test_a_replacement_is_no_more_open_than_the_old_file(disk, replace, old):
    make("file", old)
    replace(disk, "file")
    assert mode("file") == old


@pytest.mark.parametrize("replace", REPLACEMENTS[:3])
def test_a_staging_file_is_private_from_its_creation(disk, replace, monkeypatch):
    make("file", 0o600)
    first_modes, real_open = [], os.open

    def note(path, *arguments):
        descriptor = real_open(path, *arguments)
        first_modes.extend([mode(path)] * paths.is_staging(path))
        return descriptor

    monkeypatch.setattr(os, "open", note)
    replace(disk, "file")
    assert first_modes == [0o600]


@pytest.mark.parametrize(
    ("source", "old", "new"), [(0o600, 0o644, 0o600), (0o755, 0o644, 0o755), (0o755, 0o600, 0o700)]
)
def test_a_copy_has_what_both_ends_allow_and_stays_executable(disk, source, old, new):
    make("source", source), make("target", old)
    disk.copy_file("source", "target")
    assert mode("target") == new


@pytest.mark.parametrize("create", [*REPLACEMENTS, by_link])
def test_files_made_under_a_ceiling_keep_below_it_on_any_thread(disk, create):
    make("model", 0o640), make("other", 0o604)
    with no_wider_than(disk.stat("model"), None), no_wider_than(disk.stat("other")):
        Job(lambda: create(disk, "private")).result()
    create(disk, "usual")
    assert (mode("private"), mode("usual")) == (0o600, 0o644)


def test_folders_made_under_a_ceiling_stay_usable_by_whoever_may_read(disk):
    make("model", 0o440)
    with no_wider_than(disk.stat("model")):
        disk.recursively_create_dir("a/b")
    assert mode("a") == mode("a/b") == 0o750


@pytest.mark.parametrize("replace", REPLACEMENTS)
def test_a_replacement_keeps_the_owner_and_group(disk, replace):
    if os.geteuid():
        pytest.skip("Here files cannot be given away.")
    make("file", 0o640)
    os.chown("file", STRANGER, STRANGER)
    replace(disk, "file")
    assert (os.stat("file").st_uid, os.stat("file").st_gid, mode("file")) == (4242, 4242, 0o640)


def test_a_group_that_cannot_be_kept_gives_its_rights_to_no_other(disk, monkeypatch):
    if os.geteuid():
        pytest.skip("Here files cannot be given away.")
    make("file", 0o640)
    os.chown("file", -1, STRANGER)
    monkeypatch.setattr(os, "chown", lambda *_: os.close(-1))
    by_atomic_file(disk, "file")
    assert mode("file") == 0o600


@pytest.mark.parametrize("replace", REPLACEMENTS)
def test_an_access_list_is_kept_so_its_mask_is_not_taken_for_the_groups_rights(disk, replace):
    make("file", 0o600)
    set_access_list("file", entries := access_list(stranger=4, group=0))
    replace(disk, "file")
    assert os.getxattr("file", ACL) == entries


def test_a_replacement_inherits_no_access_that_the_old_file_lacked(disk):
    make("file", 0o640)
    set_access_list(".", access_list(stranger=4, group=4), "system.posix_acl_default")
    by_atomic_file(disk, "file")
    assert ACL not in os.listxattr("file")
