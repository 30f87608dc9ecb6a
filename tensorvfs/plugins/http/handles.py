"""A handle of libcurl: one transfer at a time, over connections that it keeps open."""

from __future__ import annotations

import ctypes
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec

from tensorvfs.filesystem_api.errors import UnimplementedError
from tensorvfs.filesystem_api.files import Bytes

Settings = Mapping[int, int | bytes | list[bytes] | None]
"""libcurl's options."""
Sink = memoryview | Callable[[bytes], bool] | None
"""Where a body goes: into a buffer until that is full, to a function until that returns False, or
into ``CurlHandle.body``."""


# pycurl has to use its own libcurl and OpenSSL, whatever the process has loaded.


def _find_extension() -> str | None:
    spec = find_spec("pycurl")
    if spec and spec.submodule_search_locations:
        spec = PathFinder.find_spec("_pycurl", spec.submodule_search_locations)
    return spec.origin if spec else None


EXTENSION = _find_extension()
"""The file of pycurl's compiled module, through which libcurl's own functions are found."""

if sys.platform == "linux" and EXTENSION and hasattr(os, "RTLD_DEEPBIND"):
    # TensorFlow's library has other versions of both, which win if it was loaded globally.
    # Binding deeply also bypasses a replaced malloc, so it is done only when it must be.
    if any(hasattr(ctypes.CDLL(None), name) for name in ("curl_easy_init", "SSL_new")):
        ctypes.CDLL(EXTENSION, os.RTLD_NOW | os.RTLD_DEEPBIND)

pycurl = import_module("pycurl")


def refusal(option: int, code: int) -> UnimplementedError:
    """Return the error for a setting that this build of libcurl lacks. No retry would cure it."""
    names = (name for name, value in vars(pycurl).items() if name.isupper() and value == option)
    return UnimplementedError(
        f"libcurl refuses the setting {'/'.join(names) or option} with error {code}; install "
        f"pycurl from its wheel ({pycurl.version})"
    )


class CurlHandle(ABC):
    """One thread uses it at a time, as libcurl demands.

    Only ``progress`` and ``interrupt`` may be called meanwhile, and they never call libcurl.
    """

    head: bytes
    """The status line and headers, from before a sink is first called."""
    body: bytes
    received: int

    @abstractmethod
    def perform(self, settings: Settings, body: Bytes | None, sink: Sink) -> tuple[int, str]:
        """Send a request once, and give libcurl's error code and text.

        libcurl would repeat one whose connection was lost, and so perhaps a write. That fails.
        """

    @abstractmethod
    def progress(self) -> int:
        """Return a count that is 0 until the request goes out, and changes when bytes move."""

    @abstractmethod
    def interrupt(self) -> None:
        """Make ``perform`` return soon. The handle is of no use afterwards."""

    @abstractmethod
    def close(self) -> None:
        """Close the connections."""


class CallbackHandle(CurlHandle):
    """For where libcurl cannot be called directly, as on Windows. It takes the GIL per 16 KiB."""

    def __init__(self) -> None:
        self._curl = pycurl.Curl()
        self._is_interrupted = False
        self._sent = self._moved = 0

    def perform(self, settings: Settings, body: Bytes | None, sink: Sink) -> tuple[int, str]:
        self.head, self.received = b"", 0
        chunks: list[bytes] = []

        def on_request(*addresses: object) -> bool:
            self._sent += 1
            return self._sent > 1

        def on_header(line: bytes) -> None:
            self.head += line

        def on_body(chunk: bytes) -> int:
            if isinstance(sink, memoryview):
                chunk = chunk[: len(sink) - self.received]
                sink[self.received : self.received + len(chunk)] = chunk
            elif sink is None:
                chunks.append(chunk)
            elif not sink(chunk):
                return 0
            self.received += len(chunk)
            return len(chunk)

        def on_progress(_: int, down: int, __: int, up: int) -> bool:
            self._moved = down + up
            return self._is_interrupted

        callbacks = {
            pycurl.PREREQFUNCTION: on_request,
            pycurl.HEADERFUNCTION: on_header,
            pycurl.WRITEFUNCTION: on_body,
            pycurl.XFERINFOFUNCTION: on_progress,
            pycurl.NOPROGRESS: False,
        }
        try:
            if body is not None:
                self._set(pycurl.POSTFIELDS, bytes(body))
            for option, value in {**settings, **callbacks}.items():
                self._set(option, value)
            self._curl.perform()
        except pycurl.error as error:
            return error.args[0], error.args[1]
        finally:
            self.body = b"".join(chunks)
            self._sent = self._moved = 0
            self._curl.reset()
        return 0, ""

    def _set(self, option: int, value: object) -> None:
        try:
            self._curl.setopt(option, value)
        except pycurl.error as error:
            raise refusal(option, error.args[0]) from None

    def progress(self) -> int:
        return self._sent + self._moved

    def interrupt(self) -> None:
        self._is_interrupted = True

    def close(self) -> None:
        self._curl.close()
