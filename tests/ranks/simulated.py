"""Ranks as threads of one process, which talk through a dict."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from tensorvfs.checkpoint.training import ranks
from tensorvfs.checkpoint.training.nested import state

_world = contextvars.ContextVar("world", default=ranks.ALONE)


class DictStore(dict):
    def put(self, key, value):
        assert len(value) <= 8 << 20  # The limit of PyTorch's store.
        self[key] = value

    def delete(self, key):
        self.pop(key, None)


class Job:
    def __init__(self, size, store=None):
        self.store = DictStore() if store is None else store
        self.worlds = [ranks.World(rank, size, self.store) for rank in range(size)]

    def outcomes(self, work):
        """Return what ``work(rank)`` returns or raises on each rank."""

        def run(world):
            _world.set(world if world.size > 1 else ranks.ALONE)
            try:
                return work(world.rank)
            except Exception as error:
                return error

        with (
            mock.patch.object(state, "current_world", _world.get),
            ThreadPoolExecutor(len(self.worlds)) as pool,
        ):
            return list(pool.map(run, self.worlds))

    def run(self, work):
        outcomes = self.outcomes(work)
        for error in outcomes:
            if isinstance(error, Exception):
                raise error
        return outcomes
