"""Transfers that run without the GIL from start to end, through libcurl's C interface.

pycurl supplies the library, but hands each 16 KiB to Python, which costs 5 ms beside a busy thread.
Here libcurl writes to C streams that lie over the caller's memory. Calls that cannot block keep
the GIL, so a request on an open connection gives it up once.
"""

from __future__ import annotations

import ctypes
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import CFUNCTYPE, byref, c_char, c_char_p, c_int, c_int64, c_long, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any

from tensorvfs.base.native import kernels
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.http.handles import EXTENSION, CurlHandle, Settings, Sink, pycurl, refusal

# What curl.h defines and pycurl keeps to itself.
_ERRORBUFFER, _HEADERDATA, _XFERINFODATA, _PREREQDATA = 10010, 10029, 10057, 10313
_UNBUFFERED = 2

_OpenSocket = CFUNCTYPE(c_int, c_void_p, c_int, ctypes.POINTER(c_int))
_CloseSocket = CFUNCTYPE(c_int, c_void_p, c_int)
_Write = CFUNCTYPE(c_size_t, c_void_p, c_size_t, c_size_t, c_void_p)
_CURL: dict[str, tuple[Any, ...]] = {
    "curl_easy_init": (c_void_p,),
    "curl_easy_setopt": (c_int, c_void_p, c_int),
    "curl_easy_getinfo": (c_int, c_void_p, c_int),
    "curl_easy_perform": (c_int, c_void_p),
    "curl_easy_reset": (None, c_void_p),
    "curl_easy_cleanup": (None, c_void_p),
    "curl_slist_append": (c_void_p, c_void_p, c_char_p),
    "curl_slist_free_all": (None, c_void_p),
}
_LIBC: dict[str, tuple[Any, ...]] = {
    "fmemopen": (c_void_p, c_void_p, c_size_t, c_char_p),
    "open_memstream": (c_void_p, c_void_p, c_void_p),
    "setvbuf": (c_int, c_void_p, c_void_p, c_int, c_size_t),
    "fwrite": (c_size_t,),
    "fflush": (c_int, c_void_p),
    "ftell": (c_long, c_void_p),
    "fclose": (c_int, c_void_p),
    "free": (None, c_void_p),
}


@cache
def functions() -> SimpleNamespace | None:
    """Return the C functions, or None where pycurl's extension does not lead to them."""
    found = {}
    try:
        for path, signatures in ((EXTENSION or "pycurl", _CURL), (None, _LIBC)):
            for name, (result, *arguments) in signatures.items():
                kind = ctypes.CDLL if name == "curl_easy_perform" else ctypes.PyDLL
                function = found[name] = kind(path)[name]
                function.restype, function.argtypes = result, arguments
    except (AttributeError, OSError, TypeError):
        return None
    return SimpleNamespace(**found)


@cache
def _counters() -> dict[int, object]:
    """Return our C callbacks. Without them only libcurl's own, coarser limit ends a stall."""
    if kernels:
        with suppress(AttributeError):
            ours = ctypes.CDLL(kernels.__file__)
            return {
                pycurl.PREREQFUNCTION: ours.tensorvfs_count_request,
                pycurl.XFERINFOFUNCTION: ours.tensorvfs_count_bytes,
                pycurl.NOPROGRESS: c_long(0),
            }
    return {}


class NativeHandle(CurlHandle):
    """Another thread sees only what is ours: the count of progress, and the sockets."""

    def __init__(self, c: SimpleNamespace) -> None:
        self._c = c
        self._easy = c.curl_easy_init()
        self._error = ctypes.create_string_buffer(256)
        self._sockets: dict[int, socket.socket] = {}
        self._closing = threading.Lock()  # A closed socket's number may at once be another's.
        self._progress = c_int64()
        self._is_interrupted = self._was_lost = False
        self._callbacks = {
            **_counters(),
            **dict.fromkeys((_PREREQDATA, _XFERINFODATA), byref(self._progress)),
            pycurl.OPENSOCKETFUNCTION: _OpenSocket(self._open_socket),
            pycurl.CLOSESOCKETFUNCTION: _CloseSocket(self._close_socket),
            pycurl.HEADERFUNCTION: c.fwrite,
        }

    def perform(self, settings: Settings, body: Bytes | None, sink: Sink) -> tuple[int, str]:
        c, self.body, self.received, self._was_lost = self._c, b"", 0, False
        with ExitStack() as stack:
            stack.callback(c.curl_easy_reset, self._easy)
            head, read_head = self._growing_stream(stack)
            pointers = {**self._callbacks, _ERRORBUFFER: self._error, _HEADERDATA: head}
            if body is not None:
                pointers[pycurl.POSTFIELDSIZE_LARGE] = c_int64(len(body))
                pointers[pycurl.POSTFIELDS] = _pointer_to(body)
            if sink is None:
                pointers[pycurl.WRITEDATA], read_body = self._growing_stream(stack)
            elif isinstance(sink, memoryview):
                pointers[pycurl.WRITEDATA] = stream = self._stream_over(sink, stack)
            else:
                pointers[pycurl.WRITEFUNCTION] = self._writer(sink, read_head)
            for option, value in settings.items():
                pointers[option] = self._convert(value, stack)
            for option, pointer in pointers.items():
                if code := c.curl_easy_setopt(self._easy, option, pointer):
                    raise refusal(option, code)
            self._error.value = b""
            code = c.curl_easy_perform(self._easy)
            self._progress.value = 0
            self.head = read_head()
            if sink is None:
                self.body = read_body()
                self.received = len(self.body)
            elif isinstance(sink, memoryview):
                self.received = c.ftell(stream)
        if self._was_lost:
            return pycurl.E_RECV_ERROR, "the server hung up"
        return code, self._error.value.decode(errors="replace")

    def progress(self) -> int:
        return self._progress.value

    def interrupt(self) -> None:
        self._is_interrupted = True
        with self._closing:
            for each in list(self._sockets.values()):
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        easy, self._easy = self._easy, None
        self._c.curl_easy_cleanup(easy)
        self._callbacks.clear()

    def _open_socket(self, _: int, purpose: int, kind: Any) -> int:
        sent = c_long()
        self._c.curl_easy_getinfo(self._easy, pycurl.REQUEST_SIZE, byref(sent))
        self._was_lost = sent.value > 0  # It wants to send again.
        if not (self._is_interrupted or self._was_lost):
            with suppress(OSError):
                made = socket.socket(kind[0], socket.SOCK_STREAM)
                self._sockets[made.fileno()] = made
                return made.fileno()
        return -1

    def _close_socket(self, _: int, descriptor: int) -> int:
        with self._closing, suppress(OSError):
            self._sockets.pop(descriptor).close()
        return 0

    def _convert(self, value: int | bytes | list[bytes] | None, stack: ExitStack) -> object:
        if not isinstance(value, list):
            return c_long(value) if isinstance(value, int) else c_char_p(value)
        first = None
        for text in value:
            first = self._c.curl_slist_append(first, text)
        stack.callback(self._c.curl_slist_free_all, first)
        return c_void_p(first)

    def _growing_stream(self, stack: ExitStack) -> tuple[c_void_p, Callable[[], bytes]]:
        """Return a stream in memory, and what reads all that it holds."""
        c, start, size = self._c, c_void_p(), c_size_t()
        stream = _opened(c.open_memstream(byref(start), byref(size)))
        stack.callback(lambda: (c.fclose(stream), c.free(start), size))

        def read() -> bytes:
            c.fflush(stream)
            return ctypes.string_at(start, size.value)

        return stream, read

    def _stream_over(self, buffer: memoryview, stack: ExitStack) -> c_void_p:
        # Opened to write only, it would end what it holds with a zero.
        stream = _opened(self._c.fmemopen(_pointer_to(buffer), len(buffer), b"r+"))
        stack.callback(self._c.fclose, stream)
        self._c.setvbuf(stream, None, _UNBUFFERED, 0)
        return stream

    def _writer(self, sink: Callable[[bytes], bool], read_head: Callable[[], bytes]) -> object:
        def write(start: int, _: int, count: int, __: int) -> int:
            if not self.received:
                self.head = read_head()
            self.received += count
            return count if sink(ctypes.string_at(start, count)) else 0

        return _Write(write)


def _pointer_to(data: Bytes) -> object:
    """Return a pointer that keeps the bytes alive. Only those of a read-only view are copied."""
    if not data or memoryview(data).readonly:
        return c_char_p(bytes(data))
    return byref(c_char.from_buffer(data))


def _opened(stream: int | None) -> c_void_p:
    if not stream:
        raise MemoryError("there is no memory for a response")
    return c_void_p(stream)
