"""The Hugging Face Hub. Its own backend lists it, and our HTTP client reads it in parallel."""

from __future__ import annotations

from importlib import import_module
from typing import Any, ClassVar

import fsspec

from tensorvfs.filesystem_api import FileStatistics, RandomAccessFile
from tensorvfs.filesystem_api.errors import AbortedError, IsADirectory, NotFoundError
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.plugins.fsspec.filesystem import FsspecFilesystem
from tensorvfs.plugins.http.client import TRANSIENT_STATUSES
from tensorvfs.plugins.http.messages import Headers, Response
from tensorvfs.plugins.web import HTTPSFilesystem
from tensorvfs.plugins.web.client import WEB_OPTIONS, WebClient, WebRequest
from tensorvfs.plugins.web.files import WebReader, probe

_CHANGED = "the file has changed since it was opened"


class HubFilesystem(FsspecFilesystem):
    """A file costs one request to the Hub's resolver, whose redirect then serves every range."""

    declared_options: ClassVar[Any] = (*FsspecFilesystem.declared_options, *WEB_OPTIONS)
    limits_bandwidth = True

    def init(self) -> None:
        super().init()
        self.read_hints = HTTPSFilesystem.read_hints
        self._client = WebClient(self.protocol, self.options, self._credentials)

    def cleanup(self) -> None:
        super().cleanup()
        self._client.close()

    def stat(self, path: str) -> FileStatistics:
        """Every use starts here, with the one request that the Hub's backend does not retry."""
        request, describe = WebRequest.of(""), super().stat
        request.origin = "the Hub"

        def attempt(_: object) -> FileStatistics:
            try:
                return describe(path)
            except Exception as error:
                answer: Any = getattr(error.__cause__ or error, "response", None)
                if getattr(answer, "status_code", None) not in TRANSIENT_STATUSES:
                    raise
                headers = Headers(map(":".join, answer.headers.items()))
                response = Response(answer.status_code, headers)
                raise self._client.transient(request, response) from error

        return self._client.retry(request, attempt)

    def open_listed_file(self, path: str, statistics: FileStatistics) -> RandomAccessFile:
        if statistics.is_directory:
            raise IsADirectory("it is a directory")
        backend, name = self._locate(path)
        request = WebRequest.of(backend.call(lambda fs: str(fs.url(name))))
        served, has_ranges = probe(self._client, request)
        if served.version is None:  # A mirror without ETags needs a look after every read.
            return super().open_listed_file(path, statistics)
        # The listing and the download name versions differently, so this ties the two together.
        if served.length != statistics.length or not is_same_version(self.stat(path), statistics):
            raise AbortedError(_CHANGED)
        return _HubReader(WebReader(self._client, request, served, has_ranges), statistics)

    def _credentials(self) -> dict[str, str]:
        """Ask for each file, since the user may have logged in since the last."""
        given = fsspec.config.conf.get(self.protocol, {}) | (self.options["storage_options"] or {})
        headers = import_module("huggingface_hub.utils").build_hf_headers(token=given.get("token"))
        return {name: text for name, text in headers.items() if name.lower() == "authorization"}


class _HubReader(RandomAccessFile):
    def __init__(self, reader: WebReader, listed: FileStatistics) -> None:
        self._reader, self._listed = reader, listed

    def read_into(self, offset: int, buffer: memoryview) -> int:
        try:
            return self._reader.read_into(offset, buffer)
        except NotFoundError:
            raise AbortedError(_CHANGED) from None

    def stat(self) -> FileStatistics:
        return self._listed

    def close(self) -> None:
        self._reader.close()
