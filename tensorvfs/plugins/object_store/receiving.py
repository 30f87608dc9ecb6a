"""Taking a response's body from the socket straight into the caller's buffer.

Through aiohttp each byte is copied three times, twice under the GIL and all on the loop's thread.
So for a body of known length, its protocol is set aside until the body has come.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from aiohttp import ClientResponse


async def receive_into(
    response: ClientResponse, buffer: memoryview, advance: Callable[[int], None]
) -> None:
    """Fill the buffer from the start of the body, calling ``advance`` with each count."""
    body, is_exact = response.content, response.content_length == len(buffer)
    while buffer:
        chunk = body.read_nowait(len(buffer))
        if not chunk and is_exact and response.connection and response.connection.transport:
            await _Receiver(response.connection.transport, buffer, advance).run()
            body.feed_eof()  # So that aiohttp takes the connection back.
            return
        if not (chunk := chunk or await body.read(len(buffer))):
            raise _cut_short()
        buffer[: len(chunk)] = chunk
        buffer = buffer[len(chunk) :]
        advance(len(chunk))


class _Receiver(asyncio.BufferedProtocol):
    def __init__(
        self, transport: asyncio.Transport, buffer: memoryview, advance: Callable[[int], None]
    ) -> None:
        self._transport = transport
        self._rest = buffer
        self._advance = advance
        self._owner = transport.get_protocol()
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        if self._transport.is_closing():
            raise _cut_short()
        self._transport.set_protocol(self)
        try:
            await self._done
        finally:
            if self._done.cancelled():
                self._transport.set_protocol(self._owner)
                self._transport.abort()

    def get_buffer(self, sizehint: int) -> Any:
        return self._rest

    def buffer_updated(self, nbytes: int) -> None:
        self._rest = self._rest[nbytes:]
        self._advance(nbytes)
        if not self._rest:
            self._transport.set_protocol(self._owner)
            if not self._done.done():
                self._done.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.connection_lost(exc)
        if not self._done.done():
            self._done.set_exception(exc or _cut_short())


def _cut_short() -> ConnectionError:
    return ConnectionError("the answer was cut short")
