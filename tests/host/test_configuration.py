"""Where options come from, and config files as people save them."""

import pytest

from tensorvfs.errors import InvalidArgumentError, NotFoundError
from tensorvfs.filesystem_api import EnvironmentVariable, Option
from tests.support.minimal_plugins import ReadOnlyFilesystem


class Tuned(ReadOnlyFilesystem):
    declared_options = (
        Option("place", str, "default", environment=("DEMO_STRONG", "DEMO_WEAK")),
        Option(
            "seconds",
            float,
            environment=(EnvironmentVariable("DEMO_MS", lambda ms: int(ms) / 1e3),),
        ),
    )


@pytest.fixture
def option(registry):
    registry.register("demo", Tuned)
    return lambda name="place", uri="demo://bucket/key": registry.resolve(uri)[0].options[name]


def test_each_source_beats_those_before_it(registry, option, config, monkeypatch):
    assert option() == "default"
    for value, apply in [
        ("weak", lambda: monkeypatch.setenv("DEMO_WEAK", "weak")),
        ("strong", lambda: monkeypatch.setenv("DEMO_STRONG", "strong")),
        ("file", lambda: config("demo.place = 'file'")),
        ("bucket", lambda: config("['demo://bucket']\nplace = 'bucket'\n[demo]\nplace = 'file'")),
        ("own", lambda: monkeypatch.setenv("TENSORVFS_DEMO_PLACE", "own")),
        ("call", lambda: registry.configure("demo", place="call")),
        ("narrow", lambda: registry.configure("demo://bucket", place="narrow")),
    ]:
        apply()
        assert option() == value
    assert option(uri="demo://other") == "call"
    registry.configure("demo://bucket", place=None)
    registry.configure("demo", place=None)
    assert option() == "own"


def test_the_file_in_the_users_config_folder_is_read(option, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "tensorvfs").mkdir()
    (tmp_path / "tensorvfs" / "config.toml").write_text("demo.place = 'home'")
    assert option() == "home"


def test_a_bad_value_names_its_source_and_a_stronger_one_cures_it(registry, option, monkeypatch):
    monkeypatch.setenv("DEMO_MS", "1500")
    assert option("seconds") == 1.5
    monkeypatch.setenv("DEMO_MS", "soon")
    with pytest.raises(InvalidArgumentError, match="from DEMO_MS"):
        option()
    registry.configure("demo", seconds=2)
    assert option("seconds") == 2


def test_an_unknown_option_is_an_error_in_every_source(registry, option, config, monkeypatch):
    with pytest.raises(InvalidArgumentError, match="did you mean 'place'"):
        registry.configure("demo", plaec="x")
    config("demo.plaec = 'x'")
    with pytest.raises(InvalidArgumentError, match=r"config\.toml: unknown option 'plaec'"):
        option()
    config("")
    monkeypatch.setenv("TENSORVFS_DEMO_PLAEC", "x")
    with pytest.raises(InvalidArgumentError, match="TENSORVFS_DEMO_PLAEC"):
        option()


def test_a_variable_goes_to_the_longest_scheme_that_fits(registry, option, monkeypatch):
    registry.register("demo-two", Tuned)
    monkeypatch.setenv("TENSORVFS_DEMO_TWO_PLACE", "second")
    assert (option(), option(uri="demo-two://x")) == ("default", "second")


def test_one_filesystem_is_made_for_each_configuration(registry, option):
    registry.configure("demo://c", place="elsewhere")
    a, b, c = (registry.resolve(f"demo://{bucket}/key")[0] for bucket in "abc")
    assert a is b is not c


CLEAN = "[demo]\nplace = 'Zoë'\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-8-sig"),
        "\n\n# réglages\n  [demo]  # là\n\n\tplace='Zoë'   ".encode(),
        "['demo://']\nplace = 'Zoë'".encode(),
    ],
    ids=["CRLF", "CR", "BOM", "blank lines and comments", "scheme with slashes"],
)
def test_files_as_people_save_them_give_the_same(option, config, content):
    config(content)
    assert option() == "Zoë"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "saved as UTF-8"),
        (CLEAN.encode("cp1252"), "saved as UTF-8"),
        ("[demo]\nplace = “Zoë”", "line 2.*curly quotes"),
        ("[demo]\nplace =\xa0'Zoë'", "line 2.*no-break space"),
        ('[demo]\nplace = "C:\\Users\\me"', "single quotes"),
        ('[demo]\nplace = "C:\\temp\\new"', "single quotes"),
        ("place = 'Zoë'", "'place' stands outside any table"),
        ("[demo]\nplugins = ['a.py']", r"must come before \[demo\]"),
        ("plugins = [1]", "list of names"),
        ("['demo://bucket/folder']", "a scheme or a bucket"),
        ("[gs]\n[gcs]", "second table for gs"),
        ("['models://a']\nwraps = 's3://'", "must be a bare scheme"),
        ("[s3]\nwraps = 'gs://bucket'", "built in, so it cannot wrap"),
        ("[S3]\nparallelism = 1", "lower case"),
        ("#" * (1 << 20) + "\n", "1 MiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_that_cannot_be_read_names_itself_and_the_cause(option, config, content, cause):
    path = config(content)
    with pytest.raises(InvalidArgumentError, match=cause) as caught:
        option()
    assert caught.value.uri == str(path)


def test_a_named_file_must_exist(option, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORVFS_CONFIG", str(tmp_path / "gone.toml"))
    with pytest.raises(NotFoundError, match=r"gone\.toml"):
        option()
