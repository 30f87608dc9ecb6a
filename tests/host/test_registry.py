"""Registration, validation, entry points and lazy loading."""

import subprocess
import sys
from unittest import mock

import pytest

from tensorvfs.errors import (
    AlreadyExistsError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
)
from tensorvfs.filesystem_api import Filesystem, Guarantees, Option, ReadHints
from tensorvfs.loader import survey
from tensorvfs.loader.configuration import Configuration
from tensorvfs.testing.threads import together
from tests.support.minimal_plugins import PutFilesystem, ReadOnlyFilesystem

SOUND = "tests.support.minimal_plugins:ReadOnlyFilesystem"


def variant(**members):
    return type("Variant", (ReadOnlyFilesystem,), members)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Make a package's entry points visible, as pip would."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(package, **schemes):
        folder = tmp_path / f"{package}-1.2.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1.2\n")
        lines = "".join(f"{scheme} = {target}\n" for scheme, target in schemes.items())
        (folder / "entry_points.txt").write_text(f"[tensorvfs.filesystems]\n{lines}")
        monkeypatch.syspath_prepend(tmp_path)  # Again, to drop the import system's caches.

    return install


def test_a_scheme_registers_once_unless_replaced(registry):
    registry.register("my-fs", ReadOnlyFilesystem)
    for scheme in ("my-fs", "s3", "gcs"):
        with pytest.raises(AlreadyExistsError, match="replace=True"):
            registry.register(scheme, ReadOnlyFilesystem)
    registry.register("my-fs", lambda _: ReadOnlyFilesystem(files={"a": b""}), replace=True)
    filesystem, path = registry.resolve("my-fs://b/../a")
    assert filesystem.path_exists(path)


def test_unregistering_cleans_up_and_restores_a_built_in(registry):
    calls = []
    plugin = variant(init=lambda _: calls.append("init"), cleanup=lambda _: calls.append("cleanup"))
    registry.register("memory", plugin, replace=True)
    filesystems = together(4, lambda _: registry.resolve("memory://")[0])
    filesystems[0].cleanup()  # One user must not take it from the others.
    assert (len(set(filesystems)), calls) == (1, ["init"])
    registry.unregister("memory")
    assert calls == ["init", "cleanup"]
    assert registry.resolve("memory://")[0].guarantees.atomic_transactions
    with pytest.raises(NotFoundError):
        registry.unregister("never")


def test_an_unknown_scheme_lists_the_known_ones_and_the_extras(registry):
    with pytest.raises(UnimplementedError, match=r"'s4'.*file, gcs, gs.*s3.*tensorvfs\[s3\]"):
        registry.resolve("s4://bucket")


@pytest.mark.parametrize(("scheme", "module", "extra"), [("s3", "s3", "s3"), ("gcs", "gcs", "gcs")])
def test_a_missing_extra_is_named(registry, monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, f"tensorvfs.plugins.{module}", None)
    monkeypatch.delattr(f"tensorvfs.plugins.{module}", raising=False)
    with pytest.raises(UnimplementedError, match=rf"needs the extra tensorvfs\[{extra}\]"):
        registry.resolve(f"{scheme}://bucket")


@pytest.mark.parametrize("scheme", ["a b", "3d", "x://", "é"])
def test_a_name_that_cannot_start_a_uri_is_refused(registry, scheme):
    with pytest.raises(InvalidArgumentError, match="not a scheme"):
        registry.register(scheme, ReadOnlyFilesystem)


async def _asynchronous(self, path):
    pass


@pytest.mark.parametrize(
    ("factory", "fault"),
    [
        (Filesystem, "lacks the required operation stat"),
        (dict, "not a subclass"),
        (ReadOnlyFilesystem(), "must be a Filesystem subclass"),
        (lambda: None, "must take one argument"),
        (variant(contract_version=2), "contract_version is 2"),
        (variant(stat=lambda self: None), r"stat must take \(self, path\)"),
        (variant(scan=lambda self, path: None), "prefix=..., recursive=..."),
        (variant(stat=_asynchronous), "stat is async"),
        (variant(delete_file=None), "delete_file is not callable"),
        (variant(declared_options=["endpoint"]), "list of Option objects"),
    ],
)
def test_a_faulty_plugin_is_refused_at_registration_by_name(registry, factory, fault):
    with pytest.raises(InvalidArgumentError, match=f"plugin .+ cannot serve bad://: .*{fault}"):
        registry.register("bad", factory)
    assert "bad" not in registry.schemes()


@pytest.mark.parametrize(
    ("factory", "kind", "fault"),
    [
        (lambda options: "text", InvalidArgumentError, "not a subclass"),
        (variant(guarantees=Guarantees(atomic_rename=True)), InvalidArgumentError, "rename_file"),
        (variant(read_hints=ReadHints(piece_size=0)), InvalidArgumentError, "out of range"),
        (lambda options: 1 / 0, InternalError, "ZeroDivisionError"),
        (variant(init=lambda self: {}["key"]), InternalError, "Variant failed to start: KeyError"),
    ],
)
def test_what_a_factory_makes_is_checked_at_first_use(registry, factory, kind, fault):
    registry.register("bad", factory)
    with pytest.raises(kind, match=fault):
        registry.resolve("bad://x")


def test_entry_points_are_found_even_if_installed_late(registry, install):
    assert "late" not in registry.schemes()
    install("latecomer", late=SOUND)
    assert registry.resolve("late://")[0].is_directory("")
    summary = survey.summarize(registry, "late")
    assert (summary.source, summary.version) == (f"package latecomer ({SOUND})", "1.2")


def test_a_broken_package_breaks_only_its_own_scheme(registry, install, tmp_path):
    (tmp_path / "exits_on_import.py").write_text("raise SystemExit('no licence')")
    install("mixed", good=SOUND, bad="exits_on_import:Plugin")
    with pytest.raises(UnimplementedError, match=r"package mixed .*SystemExit: no licence"):
        registry.resolve("bad://x")
    assert registry.resolve("good://")[0].is_directory("")


def test_a_package_takes_no_scheme_silently(registry, install):
    install("one", twice=SOUND, memory=SOUND)
    install("two", twice=SOUND)
    with pytest.raises(UnimplementedError, match="uninstall all but one"):
        registry.resolve("twice://x")
    assert registry.provider("memory").origin == "built-in"
    assert survey.problems(registry) == [
        f"package one ({SOUND}) is not used: memory:// is taken by built-in"
    ]


def test_flushing_reaches_filesystems_and_callbacks(registry):
    flushed = []
    registry.register("cached", variant(flush_caches=lambda _: flushed.append("plugin")))
    registry.resolve("cached://")
    registry.on_flush(lambda: flushed.append("callback"))
    registry.flush_caches()
    assert sorted(flushed) == ["callback", "plugin"]


def loaded_by(code):
    report = "; import sys; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code + report], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split())


def test_local_files_load_nothing_heavy():
    loaded = loaded_by("import tensorvfs; fs, path = tensorvfs.resolve('.'); fs.get_children(path)")
    heavy = "numpy fsspec s3fs gcsfs botocore rich ssl importlib.metadata tensorvfs.plugins.memory"
    assert loaded.isdisjoint(heavy.split())


def test_the_suite_runs_without_pytest():
    loaded = loaded_by(
        "import tensorvfs.testing as t; t.check_filesystem('memory://').assert_passed()"
    )
    assert "pytest" not in loaded


def test_configuring_reads_the_variables_no_more_often_with_many_schemes(registry, monkeypatch):
    class Coloured(PutFilesystem):
        declared_options = (Option("colour", str),)

    def reads_with(count):
        for number in range(count):
            registry.register(f"s{number}", Coloured, replace=True)
            registry.resolve(f"s{number}://a")
        with mock.patch.object(Configuration, "of_this_process", wraps=real) as read:
            registry.configure("s0", colour=str(count))
        return read.call_count

    real = Configuration.of_this_process
    assert reads_with(2) == reads_with(10)
