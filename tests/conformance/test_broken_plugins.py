"""The suite catches each of these faults, and lays it at the right operation."""

import functools
import io
import json
from dataclasses import replace
from fnmatch import fnmatchcase
from urllib.parse import unquote

import pytest
from click.testing import CliRunner

from tensorvfs.cli.main import tvfs
from tensorvfs.filesystem_api import Guarantees, Transaction, paths
from tensorvfs.plugins.memory import MemoryFilesystem
from tensorvfs.testing import check_filesystem
from tests.support.minimal_plugins import (
    BytesFile,
    PutFile,
    PutFilesystem,
    ReadOnlyFilesystem,
    registered,
)

FAULTS = []


def caught(operation, topic, words):
    """Expect a broken rule of this operation whose text has these words."""

    def note(plugin):
        FAULTS.append(pytest.param(plugin, operation, topic, words, id=plugin.__name__))
        return plugin

    return note


def reading_with(file_class):
    class Plugin(PutFilesystem):
        def new_random_access_file(self, path):
            self.get_file_size(path)
            return file_class(self.files[path])

    Plugin.__name__ = file_class.__name__
    return Plugin


@caught("new_random_access_file", "reading", "short only at the end")
@reading_with
class ShortReads(BytesFile):
    def read_into(self, offset, buffer):
        return super().read_into(offset, buffer[:65536])


@caught("new_random_access_file", "reading", "0 at or past it")
@reading_with
class FailsPastTheEnd(BytesFile):
    def read_into(self, offset, buffer):
        if offset > len(self.content):
            raise OSError("range not satisfiable")
        return super().read_into(offset, buffer)


@caught("new_random_access_file", "reading", "Threads can share")
@reading_with
class SharedCursor(BytesFile):
    def __init__(self, content):
        self.stream = io.BytesIO(content)

    def read_into(self, offset, buffer):
        self.stream.seek(offset)
        return self.stream.readinto(buffer)


@caught("new_random_access_file", "errors", "KeyError")
class ForeignError(PutFilesystem):
    def new_random_access_file(self, path):
        return BytesFile(self.files[path])


@caught("get_children", "errors", "On a file, it raises FailedPreconditionError")
class WrongError(PutFilesystem):
    def get_children(self, path):
        if not self.is_directory(path):
            raise FileNotFoundError(path)
        return super().get_children(path)


@caught("stat", "writing", "never stale")
class StaleStatistics(PutFilesystem):
    def init(self):
        self.stat = functools.cache(self.stat)


@caught("get_children", "writing", "never stale")
class StaleListings(PutFilesystem):
    def init(self):
        self.get_children = functools.cache(self.get_children)


@caught("new_random_access_file", "writing", "never stale")
class StaleContent(PutFilesystem):
    def init(self):
        self.new_random_access_file = functools.cache(self.new_random_access_file)


@caught("stat", "writing", "version stayed the same")
class LengthAsVersion(PutFilesystem):
    def stat(self, path):
        found = super().stat(path)
        return replace(found, version=str(found.length))


@caught("new_writable_file", "writing", "reuse its buffer")
class KeepsTheCallersBuffer(PutFilesystem):
    class File(PutFile):
        views = ()

        def append(self, data):
            self.views += (data,)

        def close(self):
            self.files[self.path] = b"".join(self.views)

    def new_writable_file(self, path):
        return self.File(self.files, path)


@caught("rename_file", "writing", "onto itself")
class LosesAFileRenamedToItself(PutFilesystem):
    def rename_file(self, source, target):
        self.copy_file(source, target)
        self.delete_file(source)


@caught("get_children", "listing", "bare name")
class ListsWholePaths(PutFilesystem):
    def get_children(self, path):
        return [paths.join(path, name) for name in super().get_children(path)]


@caught("get_matching_paths", "listing", "stop at a slash")
class StarCrossesSlashes(PutFilesystem):
    def get_matching_paths(self, pattern):
        return sorted(key for key in self.files if fnmatchcase(key, pattern))


@caught("delete_recursively", "directories", "only start the same")
class DeletesByPrefix(PutFilesystem):
    def delete_recursively(self, path):
        self.files = {key: value for key, value in self.files.items() if not key.startswith(path)}


@caught("delete_file", "names", "that name alone")
class DeletesByPattern(PutFilesystem):
    def delete_file(self, path):
        for key in [
            key
            for key in self.files
            if key == path or fnmatchcase(key.rpartition("/")[2], path.rpartition("/")[2])
        ]:
            del self.files[key]


@caught("translate_name", "names", "undoes format_uri")
class DecodesEscapes(PutFilesystem):
    def translate_name(self, uri):
        return unquote(super().translate_name(uri))


@caught("new_writable_file", "errors", "parent is missing")
class ClaimsRealDirectories(MemoryFilesystem):
    def new_writable_file(self, path):
        self.recursively_create_dir(paths.split(path)[0])
        return super().new_writable_file(path)


@caught("new_writable_file", "guarantees", "With atomic_put")
class ClaimsAtomicPut(MemoryFilesystem):
    guarantees = replace(MemoryFilesystem.guarantees, atomic_put=True)


@caught("rename_file", "guarantees", "With atomic_rename")
class ClaimsAtomicRename(PutFilesystem):
    guarantees = Guarantees(atomic_rename=True)

    def rename_file(self, source, target):
        self.files.pop(target, None)
        self.get_file_size(source)
        self.files[target] = self.files.pop(source)


@caught("new_random_access_file", "guarantees", "With pinned_reads")
class ClaimsPinnedReads(PutFilesystem):
    guarantees = Guarantees(atomic_put=True, pinned_reads=True)

    def new_random_access_file(self, path):
        file = super().new_random_access_file(path)
        file.read_into = lambda *read: BytesFile(self.files[path]).read_into(*read)
        return file


@caught("new_atomic_file", "guarantees", "slower of two creations")
class ChecksConditionsOnlyAtTheStart(MemoryFilesystem):
    def new_atomic_file(self, path, *, if_absent=False, if_version=None):
        super().new_atomic_file(path, if_absent=if_absent, if_version=if_version).abort()
        return super().new_atomic_file(path)


@caught("new_atomic_file", "guarantees", "UnimplementedError")
class RefusesWhatItDeclared(MemoryFilesystem):
    def new_atomic_file(self, path, *, if_absent=False, if_version=None):
        raise NotImplementedError


@caught("end_transaction", "transactions", "sees the last")
@caught("end_transaction", "transactions", "fails midway")
class ClaimsAtomicTransactions(PutFilesystem):
    guarantees = Guarantees(atomic_put=True, atomic_transactions=True)


@caught("abort_transaction", "transactions", "Aborting changes nothing")
class PublishesOnAbort(PutFilesystem):
    def abort_transaction(self, token: Transaction):
        self.end_transaction(token)


@caught("get_file_size", "overrides", "what the default would")
class OverrideDisagrees(PutFilesystem):
    def get_file_size(self, path):
        return self.stat(path).length


@pytest.mark.parametrize(("plugin", "operation", "topic", "words"), FAULTS)
def test_the_fault_is_caught(plugin, operation, topic, words):
    with registered("broken", plugin) as root:
        report = check_filesystem(root, topics=[topic])
    assert report.operations[operation] == "failing"
    assert any(operation in each.operations and words in str(each) for each in report.failures)
    with pytest.raises(AssertionError, match="breaks the contract"):
        report.assert_passed()


def test_a_read_only_plugin_is_caught_against_what_is_there():
    class Short(ReadOnlyFilesystem):
        new_random_access_file = ShortReads.new_random_access_file

    with registered("broken", lambda _: Short(files={"d/big": bytes(100_000)})) as root:
        assert check_filesystem(root).operations["new_random_access_file"] == "failing"


def test_the_command_prints_the_broken_rule_and_fails():
    with registered("broken", WrongError) as root:
        table = CliRunner().invoke(tvfs, ["plugins", "check", root])
        document = CliRunner().invoke(tvfs, ["plugins", "check", "--json", root])
    assert table.exit_code == document.exit_code == 1
    rows = [line.split(maxsplit=2) for line in table.stdout.splitlines()]
    assert ["get_children", "failing", "On a file, it raises FailedPreconditionError."] in rows
    for row in (["stat", "native"], ["copy_file", "default"], ["create_dir", "unsupported"]):
        assert row in rows
    assert "But it raised NotFoundError" in json.loads(document.stdout)["failures"][0]["detail"]
