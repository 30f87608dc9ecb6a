"""Listings are used as their pages arrive, in one order on every scheme."""

import json
import random
import tracemalloc
from functools import partialmethod

import pytest
from click.testing import CliRunner

import tensorvfs as tv
from tensorvfs.cli.main import tvfs
from tensorvfs.files.listing import Walker, measure
from tensorvfs.files.location import Location
from tensorvfs.files.matching import expand
from tensorvfs.plugins.azure.store import AzureStore
from tensorvfs.plugins.gcs.store import GCSStore
from tensorvfs.plugins.object_store import trees
from tensorvfs.plugins.object_store.store import Page
from tensorvfs.plugins.s3.store import S3Store
from tests.cloud.conftest import on
from tests.servers.proxy import answer
from tests.support.stores import write


def short_pages(monkeypatch, size):
    for store in (S3Store, GCSStore, AzureStore):
        monkeypatch.setattr(store, "pages", partialmethod(store.pages, page_size=size))


def random_tree(root, seed):
    """Make files and folders whose names sort on both sides of a slash. Give them as keys."""
    chance, keys = random.Random(seed), set()
    for _ in range(12):
        folders = chance.choices(["a", "a-b", "a.b", "a0"], k=chance.randrange(3))
        name = "/".join([*folders, chance.choice(["a!", "a.b!", "a0!", "empty/"])])
        keys |= {name, *(name[: at + 1] for at, each in enumerate(name) if each == "/")}
        if name.endswith("/"):
            tv.gfile.makedirs(f"{root}/{name[:-1]}")
        else:
            write(f"{root}/{name}", b"x")
    return sorted(keys)


@pytest.mark.parametrize("page_size", [1, 3, 1000])
def test_every_scheme_lists_in_the_order_of_keys(root, page_size, monkeypatch):
    keys = random_tree(root, page_size)
    short_pages(monkeypatch, page_size)
    assert CliRunner().invoke(tvfs, ["ls", "-R", root]).output.split() == keys
    listed = CliRunner().invoke(tvfs, ["ls", root]).output.split()
    assert sorted(listed) == [key for key in keys if "/" not in key[:-1]]
    records = json.loads(CliRunner().invoke(tvfs, ["find", "--json", root]).output)
    assert [each["uri"] for each in records] == [f"{root}/{key}".rstrip("/") for key in keys]


@pytest.mark.parametrize("store", ["s3", "gcs", "azure"])
def test_a_tree_is_deleted_in_rounds(store, request, monkeypatch):
    root = request.getfixturevalue(f"{store}_root")
    random_tree(f"{root}/tree", 0)
    write(f"{root}/tree.txt", b"x")
    short_pages(monkeypatch, 2)
    monkeypatch.setattr(trees, "_KEYS_PER_ROUND", 3)
    tv.gfile.rmtree(f"{root}/tree")
    assert tv.gfile.listdir(root) == ["tree.txt"]


@pytest.mark.parametrize("command", ["ls", "ls -R", "ls --json", "ls -l", "find", "find --json"])
@on("gcs")
def test_a_command_prints_one_page_before_it_asks_for_the_next(cloud, command, monkeypatch):
    for number in range(1001):
        cloud.put(f"{number:04}")
    cloud.proxy.inject(answer(403), lambda each: "pageToken" in each.query)
    result = CliRunner().invoke(tvfs, [*command.split(), cloud.uri])
    assert (result.exit_code, "0998" in result.stdout) == (1, True)
    if "--json" in command:
        assert len(json.loads(result.stdout)) == 999  # The folder's marker is the first key.


@on("gcs")
def test_a_walk_asks_for_no_page_before_it_is_needed(cloud, monkeypatch):
    for number in range(9):
        cloud.put(f"{number}/file")
    short_pages(monkeypatch, 3)
    with cloud.requests() as made:
        assert next(Walker().walk(Location.of(cloud.uri))).name == "0"
    assert len(made) == 1


@pytest.mark.parametrize("job", ["du", "rm"])
@on("gcs")
@pytest.mark.sweep(1)
def test_nothing_is_kept_for_each_key_or_folder(cloud, job, monkeypatch):
    cloud.put("file", b"x")
    top, statistics = expand(cloud.uri).entries[0], cloud.fs.stat(cloud.path("file"))

    def peak(count):
        def pages(self, prefix, **_):
            for page in range(count):
                names = (
                    f"{prefix.name}{page:03}/{n:02}/{end}" for n in range(99) for end in ("", "f")
                )
                yield Page([(name, statistics) for name in names], [], page == count - 1)

        monkeypatch.setattr(GCSStore, "pages", pages)
        tracemalloc.start()
        try:
            if job == "du":
                assert measure(top, 0, None)[0].files == 99 * count
            else:
                cloud.fs.delete_recursively(cloud.folder)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(trees, "_KEYS_PER_ROUND", 100)
    monkeypatch.setattr(trees, "delete_keys", lambda session, keys: {})
    assert peak(100) < peak(10) + 200_000
