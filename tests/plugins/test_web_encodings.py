"""A range of a compressed file is fine; a range that was compressed on its way is not."""

import gzip
import re

import pytest

from tensorvfs import errors
from tests.servers.web import Handler, serving
from tests.support.stores import read

CONTENT = bytes(range(256)) * 400


def site(stored, encode):
    class Site(Handler):
        def answer(self, body):
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            part = stored[first : last + 1]
            span = f"bytes {first}-{first + len(part) - 1}/{len(stored)}"
            self.reply(206, {"Content-Range": span, "Content-Encoding": "gzip"}, encode(part))

    return serving(Site)


def test_a_range_that_the_server_compressed_is_refused():
    with (
        site(CONTENT, gzip.compress) as origin,
        pytest.raises(errors.InternalError, match="Content-Encoding"),
    ):
        read(f"{origin}/file")


def test_a_file_that_is_stored_compressed_reads_as_stored():
    with site(stored := gzip.compress(CONTENT), bytes) as origin:
        assert read(f"{origin}/file") == stored
