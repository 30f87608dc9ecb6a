"""How the ranks of a job talk: through the job's own key-value store, and never by a collective.

A collective hangs if a rank has died, cannot tell which one, and must not run on another thread
than the training's. Here rank 0 leads. The others send it a message and wait for its answer.
"""

from __future__ import annotations

import os
import pickle
import sys
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple, Self, TypeVar, cast
from weakref import WeakKeyDictionary

from tensorvfs import errors
from tensorvfs.base.secrets import hide_secrets
from tensorvfs.base.threads import Job
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.errors import (
    AbortedError,
    DeadlineExceededError,
    InvalidArgumentError,
    OpError,
    UnavailableError,
    UnimplementedError,
)

Message = TypeVar("Message")
Answer = TypeVar("Answer")

DEFAULT_TIMEOUT = 600.0
"""That of PyTorch's own collectives on GPUs."""
_PART_BYTES = 4 << 20
"""PyTorch's store refuses values of more than 8 MiB."""
_PARTING_SECONDS = 10.0
"""How long rank 0, whose exit would end the store, waits for the others to hear the outcome."""


class Store(NamedTuple):
    put: Callable[[str, bytes], object]
    get: Callable[[str], bytes | None]
    delete: Callable[[str], object]


class World:
    """The ranks of one job.

    A restarted job may find the keys of its last attempt in the store. So rank 0 chooses a random
    session for all keys, and tells it to each rank under a random name of that rank's choosing.
    """

    def __init__(self, rank: int = 0, size: int = 1, store: Store | None = None) -> None:
        self.rank, self.size, self.store = rank, size, store
        self.meetings = count()
        self.nonce = os.urandom(8).hex()
        self.session = "" if rank else self.nonce
        self.strangers = set() if rank else set(range(1, size))
        """The ranks that may not know the session yet."""


ALONE = World()
_torch_worlds: WeakKeyDictionary[Any, World] = WeakKeyDictionary()


def current_world() -> World:
    """Return the job that this process has joined with JAX or PyTorch, or else ``ALONE``."""
    jax, dist = sys.modules.get("jax"), sys.modules.get("torch.distributed")
    # JAX has no public way to its store. Its own savers, and Orbax, take it from here.
    joined = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if jax and (client := getattr(joined, "client", None)) and jax.process_count() > 1:
        return _jax_world(jax, client)
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        if (group := dist.group.WORLD) not in _torch_worlds:
            own = group.get_group_store() if hasattr(group, "get_group_store") else None
            store = own and Store(own.set, partial(_torch_get, own), own.delete_key)
            _torch_worlds[group] = World(dist.get_rank(), dist.get_world_size(), store)
        return _torch_worlds[group]
    return ALONE


def _torch_get(store: Any, key: str) -> bytes | None:
    return bytes(store.get(key)) if store.check([key]) else None


@lru_cache(maxsize=1)
def _jax_world(jax: Any, client: Any) -> World:
    def get(key: str) -> bytes | None:
        try:
            return bytes(client.key_value_try_get_bytes(key))
        except RuntimeError as error:
            if str(error).startswith("NOT_FOUND"):
                return None
            raise

    put = partial(client.key_value_set_bytes, allow_overwrite=True)
    return World(jax.process_index(), jax.process_count(), Store(put, get, client.key_value_delete))


def checked_timeout(timeout: Any) -> float:
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return min(timeout, 1e6)


class Meeting:
    """One save or load that all ranks take part in. Each has to start them in the same order.

    ``subject`` says what this rank has come for. As a context manager, it tells the other ranks of
    an exception, and they raise too.
    """

    def __init__(self, world: World, subject: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        if world.size > 1 and world.store is None:
            raise UnimplementedError(
                f"to {subject} together, the ranks need a key-value store; an old PyTorch, or its "
                "MPI backend, offers none"
            )
        self.rank, self.size = world.rank, world.size
        self._world, self._subject, self._timeout = world, hide_secrets(subject), timeout
        self._number, self._steps = next(world.meetings), count()
        self._beat_seconds = min(1.0, timeout / 10)
        self._last_beat = time.monotonic()
        self._has_failed = False
        self._absent: Collection[int] = ()
        self._is_cut_off = self.size == 1

    def ask(self, message: Message, answer: Callable[[list[Message]], Sequence[Answer]]) -> Answer:
        """Return this rank's answer. Rank 0 calls ``answer`` with the message of every rank."""
        step, others = next(self._steps), range(1, self.size)
        if self.rank:
            self._wait_for([0], lambda _: self._join())
            self._send(f"{step}.from.{self.rank}", (self._subject, message))
            replies = self._wait_for([0], lambda _: self._take(f"{step}.to.{self.rank}"))
            return cast(Answer, replies[0][0])
        heard = self._wait_for(others, lambda rank: self._hear(rank, f"{step}.from.{rank}"))
        for rank in others:
            if (subject := heard[rank][0]) != self._subject:
                raise InvalidArgumentError(
                    f"rank {rank} has come to {subject}, and rank 0 to {self._subject}; all ranks "
                    "have to make the same calls in the same order, from the start of the job"
                )
        answers = answer([message, *(heard.pop(rank)[1] for rank in others)])
        for rank in others:
            self._send(f"{step}.to.{rank}", (answers[rank],))
        return answers[0]

    def from_leader(self, decide: Callable[[], Answer]) -> Answer:
        """Return on every rank what rank 0 decides."""
        return self.ask(None, lambda messages: [decide()] * len(messages))

    def beat(self) -> None:
        """Show that this rank is making progress, and raise if another has failed."""
        if self.size > 1 and time.monotonic() - self._last_beat >= self._beat_seconds:
            self._last_beat = now = time.monotonic()
            self._call("put", self._key(f"beat.{self.rank}"), repr(now).encode())
            self.raise_failure()

    def raise_failure(self) -> None:
        """Raise what another rank has reported, if one has."""
        can_hear = self.size > 1 and self._world.session
        if can_hear and (report := self._call("get", self._key("failure"))):
            self._has_failed = True
            kind, message, self._absent = pickle.loads(report)
            raise getattr(errors, kind)(message)

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks of a failure, unless they know."""
        if not (self._has_failed or self._is_cut_off):
            self._has_failed = True
            # It goes on trying after this rank has raised, if rank 0 is late to a first meeting.
            Job(partial(self._report, error)).wait(_PARTING_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.fail(error)
        if self._is_cut_off or not self._world.session:
            return
        with suppress(OpError):  # The outcome is settled.
            if self.rank:
                self._call("delete", self._key(f"beat.{self.rank}"))
                self._send(f"left.{self.rank}", (None,))
            else:
                is_interrupted = isinstance(error, KeyboardInterrupt)
                self._see_off(0 if is_interrupted else _PARTING_SECONDS)
                self._call("delete", self._key("beat.0"))

    def _report(self, error: BaseException) -> None:
        known = (each for each in type(error).__mro__ if vars(errors).get(each.__name__) is each)
        kind = next(known, AbortedError).__name__
        text = str(error) if isinstance(error, OpError) else f"{type(error).__name__}: {error}"
        report = kind, hide_secrets(f"rank {self.rank} reports: {text}"), self._absent
        if self.rank:
            self._wait_for([0], lambda _: self._join())
        if not self._call("get", self._key("failure")):
            self._call("put", self._key("failure"), pickle.dumps(report))

    def _see_off(self, seconds: float) -> None:
        present, start = set(range(1, self.size)).difference(self._absent), time.monotonic()
        while present and time.monotonic() - start < seconds:
            present = {rank for rank in present if not self._hear(rank, f"left.{rank}")}
            if present:
                self._pause(start)

    def _wait_for(self, ranks: Iterable[int], poll: Callable[[int], Any]) -> dict[int, Any]:
        """Return what polling finds for each rank. A rank that beats gets more time."""
        found: dict[int, Any] = {}
        beats: dict[int, bytes | None] = {}
        start = looked = time.monotonic()
        alive_at = dict.fromkeys(ranks, start)
        while True:
            now = time.monotonic()
            for rank in list(alive_at):
                if result := poll(rank):
                    found[rank] = result
                    del alive_at[rank]
            if not alive_at:
                return found
            self.raise_failure()
            if self._world.session and now - looked >= self._beat_seconds:
                looked = now
                for rank in alive_at:
                    if (beat := self._call("get", self._key(f"beat.{rank}"))) != beats.get(rank):
                        beats[rank], alive_at[rank] = beat, now
            if silent := [rank for rank, then in alive_at.items() if now - then > self._timeout]:
                self._absent = silent
                raise DeadlineExceededError(
                    f"rank {name_list(list(map(str, silent)))} made no progress for "
                    f"{self._timeout:g} s, while the others waited to {self._subject}; it has died "
                    "or stalled, or has skipped a call, which only a restart of the job mends"
                )
            if not self.rank:
                self.beat()
            self._pause(start)

    def _pause(self, since: float) -> None:
        """Sleep for a twentieth of the wait so far. Many ranks must not flood the store."""
        least, most = max(2e-4, self.size * 2e-5), max(0.05, self.size * 5e-4)
        time.sleep(min(max((time.monotonic() - since) / 20, least), most))

    def _join(self) -> bool:
        world = self._world
        if not world.session:
            self._call("put", f"tensorvfs.hello.{self.rank}", world.nonce.encode())
            if welcome := self._call("get", f"tensorvfs.welcome.{world.nonce}"):
                world.session = welcome.decode()
        return bool(world.session)

    def _hear(self, rank: int, name: str) -> Any:
        world = self._world
        if rank in world.strangers and (nonce := self._call("get", f"tensorvfs.hello.{rank}")):
            self._call("put", f"tensorvfs.welcome.{nonce.decode()}", world.session.encode())
        if message := self._take(name):
            world.strangers.discard(rank)
        return message

    def _send(self, name: str, message: tuple[Any, ...]) -> None:
        content = zlib.compress(pickle.dumps(message), 1)
        for start in reversed(range(0, len(content) + 1, _PART_BYTES)):  # The first tells of all.
            part = b"." + content[start : start + _PART_BYTES]  # A store may refuse an empty one.
            self._call("put", self._key(f"{name}.{start}"), part)

    def _take(self, name: str) -> Any:
        content = b""
        while part := self._call("get", key := self._key(f"{name}.{len(content)}")):
            self._call("delete", key)
            content += part[1:]
            if len(part) <= _PART_BYTES:
                return pickle.loads(zlib.decompress(content))
        return None

    def _key(self, name: str) -> str:
        return f"tensorvfs.{self._world.session}.{self._number}.{name}"

    def _call(self, operation: str, *arguments: Any) -> Any:
        """Ask the store. On another thread, since it never answers if its own process stalls."""
        job = Job(partial(getattr(self._world.store, operation), *arguments))
        job.wait(self._timeout)
        if not (job.is_running or job.failure):
            return job.result()
        self._is_cut_off = True
        cause = str(job.failure or f"no answer for {self._timeout:g} s").partition("\n")[0]
        raise UnavailableError(
            f"could not {self._subject}: rank 0, or the launcher that holds the job's store, has "
            f"died or stalled ({cause})"
        ) from job.failure
