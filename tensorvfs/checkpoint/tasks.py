"""Runs a job's independent tasks, on threads or on a cluster."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from tensorvfs.base.batches import batches
from tensorvfs.base.threads import Cancellation, run_all
from tensorvfs.checkpoint.formats import registry
from tensorvfs.checkpoint.formats.contract import Format
from tensorvfs.errors import CancelledError, OpError, UnknownError
from tensorvfs.loader.registry import Settings, default_registry

Result = TypeVar("Result")
Advance: TypeAlias = Callable[[int], None]
Progress: TypeAlias = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""

THREADS = 3
"""Each task reads in parallel and holds a few windows, so more would add memory and no speed."""
_TASKS_WANTED = 16
_SMALLEST_TASK, _LARGEST_TASK = 16 << 20, 1 << 30
_COST_OF_A_TENSOR = 4 << 10


class Task(NamedTuple, Generic[Result]):
    """Picklable work that reads and writes storage itself, and may be run twice."""

    size: int
    """About how many bytes it handles."""
    run: Callable[[Advance], Result]
    """Does the work, reporting bytes as they are done, and returns a small summary."""


def in_groups(
    names: Sequence[str],
    size: Callable[[str], int],
    work: Callable[[list[str]], Callable[[Advance], Result]],
) -> list[Task[Result]]:
    """Share tensors out among tasks, in the same way wherever those will run."""
    sizes = {name: size(name) for name in names}
    share = (sum(sizes.values()) + _COST_OF_A_TENSOR * len(sizes)) // _TASKS_WANTED
    limit = min(max(share, _SMALLEST_TASK), _LARGEST_TASK)
    groups = batches(names, lambda name: sizes[name] + _COST_OF_A_TENSOR, limit)
    return [Task(sum(map(sizes.__getitem__, group)), work(group)) for group in groups]


class Runner(NamedTuple):
    """Where tasks run, and who hears of their progress."""

    executor: Any = None
    """None for threads; or a ``concurrent.futures.Executor`` or a ``distributed.Client``."""
    progress: Progress | None = None

    def run(self, tasks: Sequence[Task[Result]]) -> list[Result]:
        """Return the results in order. After a failure, no task is still running."""
        total, done, lock = sum(task.size for task in tasks), 0, threading.Lock()

        def report(count: int) -> None:
            nonlocal done
            if self.progress:
                with lock:
                    done = min(done + count, total)
                    self.progress(done, total)

        report(0)
        run = _on_threads if self.executor is None else partial(_on_executor, self.executor)
        results = run(tasks, report)
        report(total)
        return [results[number] for number in range(len(tasks))]


def _on_threads(tasks: Sequence[Task[Result]], report: Advance) -> dict[int, Result]:
    results: dict[int, Result] = {}
    cancellation = Cancellation()

    def advance(count: int) -> None:
        cancellation.check()
        report(count)

    def run(number: int) -> None:
        results[number] = tasks[number].run(advance)

    # The first task starts first, since others may wait for it. Then the largest do.
    order = sorted(range(len(tasks)), key=lambda n: (n > 0, -tasks[n].size))
    run_all(run, order, THREADS, cancellation)
    return results


def _on_executor(
    executor: Any, tasks: Sequence[Task[Result]], report: Advance
) -> dict[int, Result]:
    is_dask = hasattr(executor, "get_executor")
    pool: Executor = executor.get_executor(pure=False) if is_dask else executor
    results: dict[int, Result] = {}
    running: dict[Future[Result], int] = {}
    try:
        # Dask "cancels" a task that goes on writing, so it gets only as many as we would wait for.
        with _naming_failures():
            most = max(2 * sum(executor.nthreads().values()), 32) if is_dask else len(tasks)
        while len(results) < len(tasks):
            with _naming_failures():
                for number in range(len(results) + len(running), len(tasks))[: most - len(running)]:
                    running[pool.submit(Portable(_run_quietly, tasks[number]))] = number
                done = wait(running, return_when=FIRST_COMPLETED).done
                results |= {running[future]: future.result() for future in done}
            report(sum(tasks[running.pop(future)].size for future in done))
    except BaseException as error:
        must_finish = is_dask and isinstance(error, Exception)
        wait([future for future in running if must_finish or not future.cancel()])
        raise
    return results


@contextmanager
def _naming_failures() -> Iterator[None]:
    """Each executor has its own errors for a dead worker, a lost scheduler or a missing module."""
    try:
        yield
    except OpError:
        raise
    except futures.CancelledError as error:
        raise CancelledError("the executor cancelled a task; has its scheduler gone?") from error
    except Exception as error:
        message = f"the executor could not run a task: {type(error).__name__}: {error}"
        raise UnknownError(message) from error


def _run_quietly(task: Task[Result]) -> Result:
    return task.run(lambda count: None)


class Portable(Generic[Result]):
    """A call that takes this process's plugins, formats and configuration with it to a worker.

    In a pickle, the arguments stay sealed until their plugins are there.
    """

    def __init__(self, function: Callable[..., Result], *arguments: Any) -> None:
        self._call = partial(function, *arguments)

    def __call__(self, *more: Any) -> Result:
        return self._call(*more)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (
            _unseal,
            default_registry.settings(),
            registry.registrations(),
            pickle.dumps(self._call),
        )


def _unseal(settings: Settings, formats: dict[str, Format], sealed: bytes, *more: Any) -> Any:
    default_registry.adopt(settings)
    registry.adopt(formats)
    return pickle.loads(sealed)(*more)
