import pytest

from tensorvfs.base.secrets import hide_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:pw@host/a@b", "sftp://me:<hidden>@host/a@b"),
        ("ftp://me:p@ss@host:21/a", "ftp://me:<hidden>@host:21/a"),
        ("ftp://me:two  words@host/a b@c", "ftp://me:<hidden>@host/a b@c"),
        ("ftp://me:4 you@ home@host/a", "ftp://me:<hidden>@host/a"),
        ("ftp://me@lab.org:pw@host/a", "ftp://me@lab.org:<hidden>@host/a"),
        ('["ftp://m:a \\"b@h", "x@y"]', '["ftp://m:<hidden>@h", "x@y"]'),
        ("s3://AKIA:se/cr+et@bucket/key", "s3://AKIA:<hidden>@bucket/key"),
        ("https://ghp_token@host/a", "https://<hidden>@host/a"),
        ("zip://m::sftp://me:pw@host/a.zip", "zip://m::sftp://me:<hidden>@host/a.zip"),
        ("read https://h/a?s=1&prefix=p: gone", "read https://h/a?s=<hidden>&prefix=p: gone"),
        ("/home/https:/me:pw@h/a?s=1", "/home/https:/me:<hidden>@h/a?s=<hidden>"),
        ("az://c/a?sv=2024&sig=a%2Fb", "az://c/a?sv=2024&sig=<hidden>"),
        ("'http://h/a?t=1' to http://h/b?t=2", "'http://h/a?t=<hidden>' to http://h/b?t=<hidden>"),
    ],
)
def test_secrets_are_hidden_and_hiding_twice_changes_nothing(text, shown):
    assert hide_secrets(text) == shown == hide_secrets(shown)


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8080/a@b",
        "abfs://container@account.dfs.core.windows.net/a",
        "s3://bucket/run?/key=0.1/what?x=1",
        "hf://user/model@main/a",
        "file://C:/mail/a@b",
        "gs://bucket: me@lab.org lacks access",
        "sftp://me@host:22: no key for me@host",
        "from sftp://me@host:22 to sftp://me@other",
        '{"uri": "http://host:80", "user": "me@lab.org"}',
        "dense/kernel:0@1",
    ],
)
def test_other_text_stays(text):
    assert hide_secrets(text) == text
