"""No message shows a URI's password or signature, whatever the scheme and the command."""

import traceback
import warnings

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner
from fsspec.implementations.local import LocalFileSystem

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tensorvfs.cli.main import tvfs
from tests import servers
from tests.servers.web import Handler, serving

SECRET = "hunter2"


@pytest.fixture
def files(tmp_path):
    folder = tmp_path / "files"
    tv.save_checkpoint(folder / "run/model", {"w": np.array([1, np.nan])})
    tv.save_checkpoint(folder / "bad/model", {"w": np.ones(3)})
    (folder / "bad/model.data-00000-of-00001").write_bytes(bytes(24))
    (folder / "text").write_text("no checkpoint, and no record")
    with tv.records.RecordWriter(folder / "records") as writer:
        writer.write(b"one")
    return folder


@pytest.fixture
def web_root(files):
    class Files(Handler):
        def answer(self, body):
            file = files / self.path.partition("?")[0].lstrip("/")
            self.reply(*((200, {}, file.read_bytes()) if file.is_file() else (404, {}, b"")))

    with serving(Files) as endpoint:
        yield endpoint


@pytest.fixture
def login_root(files):
    class Remote(LocalFileSystem):
        """Its errors quote the whole URL, as those of many backends do."""

        protocol = "login"

        @classmethod
        def _strip_protocol(cls, path):
            return f"{files}/{path.partition('@host')[2]}".rstrip("/") if "@" in path else path

        def info(self, path, **options):
            try:
                return super().info(path, **options)
            except FileNotFoundError:
                raise FileNotFoundError(f"login://me:{SECRET}@host/{path}") from None

    fsspec.register_implementation("login", Remote, clobber=True)
    yield f"login://me:{SECRET}@host"
    tv.unregister_filesystem("login")


@pytest.fixture(params=["signed", "password", "fsspec", "s3", "unknown", "unreachable"])
def uri(request):
    """Gives the URI of a name, with the secret in it."""
    if request.param == "signed":
        return (request.getfixturevalue("web_root") + f"/{{}}?X-Amz-Signature={SECRET}").format
    if request.param == "password":
        root = request.getfixturevalue("web_root").replace("://", f"://me:{SECRET}@")
    elif request.param == "fsspec":
        root = request.getfixturevalue("login_root")
    elif request.param == "s3":
        request.getfixturevalue("s3_server")
        root = f"s3://KEY:{SECRET}@{servers.programs.BUCKET}"
    elif request.param == "unreachable":
        request.getfixturevalue("monkeypatch").setenv("TENSORVFS_HTTP_RETRIES", "0")
        root = f"http://me:{SECRET}@127.0.0.1:9"
    else:
        root = f"nowhere://me:{SECRET}@host"
    return f"{root}/{{}}".format


NAMES = ["run/model", "run", "bad/model", "text", "records", "missing"]
COMMANDS = [
    "cat {}",
    "stat {}",
    "stat --json {}",
    "ls -lR {}",
    "ls -d --json {}",
    "tree {}",
    "du --json {}",
    "checksum {}",
    "ckpt ls --json {}",
    "ckpt verify --json {}",
    "ckpt diff --json {} {}",
    "records verify {}",
    "cp -rv {} out",
    "cp --dry-run {} out",
    "cp -v local {}",
    "sync -v {} synced",
    "mv -v --dry-run {} moved",
    "cp --json local {}",
    "rm --json --dry-run {}",
    "mkdir {}",
    "rm -v --dry-run {}",
    "ckpt ls {}",
    "ckpt show {} absent",
    "ckpt verify {}",
    "ckpt stats {} --html page.html",
    "ckpt diff {} {}",
    "ckpt latest {}",
    "ckpt gc --dry-run {}",
    "ckpt cp {} copy",
    "ckpt convert {} out.npz --overwrite",
    "records count {}",
]


@pytest.mark.sweep(2)
def test_no_command_shows_it(uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local").write_text("content")
    leaks = []
    for command in COMMANDS:
        for name in NAMES:
            target = uri("upload" if "local" in command else name)
            words = [word.replace("{}", target) for word in command.split()]
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                result = CliRunner().invoke(tvfs, words, catch_exceptions=False)
            assert result.exit_code in (0, 1, 3), result.output
            # What `ckpt latest` prints is for the next command to open.
            text = result.stderr if "latest" in command else result.output
            page = tmp_path / "page.html"
            said = [text, *(str(each.message) for each in warned)]
            leaks += [(command, name, each) for each in said if SECRET in each]
            if page.exists() and SECRET in page.read_text():
                leaks.append((command, name, "the page"))
                page.unlink()
    assert not leaks


@pytest.mark.sweep(3)
def test_no_traceback_or_repr_shows_it(uri):
    calls = [tv.load_checkpoint, tv.gfile.listdir, tv.gfile.stat, tv.open, tools.verify]
    for call in [*calls, lambda each: tv.load_checkpoint(each).read()]:
        for name in NAMES:
            try:
                text = repr(call(uri(name)))
            except tv.errors.OpError as error:
                text = "".join([*traceback.format_exception(error), repr(error), error.message])
            assert SECRET not in text


@pytest.mark.parametrize("command", ["{}", "ckpt ls a {}", "cp -j {} a b", "--plugin {} plugins"])
def test_wrong_usage_does_not_show_it(command):
    result = CliRunner().invoke(tvfs, command.format(f"https://me:{SECRET}@host/a").split())
    assert result.exit_code and "<hidden>" in result.output and SECRET not in result.output


def test_an_address_for_the_next_program_and_stored_data_keep_it(web_root, files):
    uri = f"{web_root}/text?sig={SECRET}"
    (files / "text").write_text(uri)
    tv.save_checkpoint(files / "note", {"source": np.array(uri.encode(), object)})
    for words in (["find", uri], ["cat", uri], ["ckpt", "show", f"{files}/note", "source"]):
        assert uri in CliRunner().invoke(tvfs, words).stdout


@pytest.mark.parametrize("scope", ["s3", "s3://bucket"])
@pytest.mark.parametrize("rest", [":{}", " {}", "{}", ":{}==", ":{}.a=b", ":a/{}.b="])
def test_a_mistyped_option_does_not_show_its_value(scope, rest):
    setting = f"{scope}.secret_access_key{rest.format(SECRET)}"
    done = CliRunner().invoke(tvfs, ["-o", setting, "options", "s3"])
    assert done.exit_code == 2 and "SCHEME.NAME=VALUE" in done.output and SECRET not in done.output
