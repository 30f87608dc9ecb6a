"""Guesses which tensors a loop will ask for next, from those that it has asked for."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain, filterfalse, islice, pairwise

from tensorvfs.checkpoint.model.names import natural_order

_TELLING_STEPS = 4
"""So many short steps in a row show an order."""
_LONGEST_STEP = 16
_NO_DIGITS = str.maketrans("", "", "0123456789")


class _Order:
    """The names in one of the orders in which programs go through them."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)

    @cached_property
    def places(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    def explains(self, recent: list[str]) -> bool:
        """Tell whether these names move forward in short steps, or stay about one layer."""
        places = [self.places[name] for name in recent]
        longest = min(max(len(self.names) // 8, 3), _LONGEST_STEP)
        return places[0] < places[-1] and all(abs(b - a) <= longest for a, b in pairwise(places))


class Forecast:
    """A loop with an order gets what follows in it. Any other gets all that it has not had yet."""

    def __init__(self, names: Collection[str]) -> None:
        self.asked: dict[str, None] = {}
        """The names that the loop has asked for, in order. Its owner adds to them."""
        self._order = _Order(names)
        self._others: list[_Order] = []
        self._unwanted_kinds: set[str] = set()

    def upcoming(self, held: Collection[str]) -> Iterator[str]:
        """Give the names that are neither had nor held, the likeliest first."""
        names, recent = self._order.names, self._recent()
        if len(self.asked) + len(held) >= len(names):
            return iter(())
        start = self._order.places[recent[-1]]
        before = () if self._order.explains(recent) else islice(names, start)
        fresh = filterfalse(self.asked.__contains__, chain(islice(names, start, None), before))
        fresh = filterfalse(held.__contains__, fresh)
        if not self._unwanted_kinds:
            return fresh
        return (name for name in fresh if _kind(name) not in self._unwanted_kinds)

    def astray(self, held: Collection[str]) -> tuple[list[str], list[str]]:
        """Give those of the held names that a loop with an order has passed, and is far from."""
        recent = self._recent()
        if len(recent) <= _TELLING_STEPS or not self._find_order(recent):
            return [], []
        places = self._order.places
        low = min(places[name] for name in recent)
        if passed := [name for name in held if places[name] < low]:
            # Many loops leave out a whole kind, such as the optimizer's slots.
            kinds = set(map(_kind, passed)) - self._unwanted_kinds
            self._unwanted_kinds |= kinds and kinds - set(map(_kind, self.asked))
        following = next(self.upcoming(held), None)
        high = len(places) if following is None else places[following]
        return passed, [name for name in held if places[name] > high]

    def missed(self, name: str) -> None:
        """Take note that a tensor was asked for and not held."""
        self._unwanted_kinds.discard(_kind(name))

    def _recent(self) -> list[str]:
        return list(islice(reversed(self.asked), _TELLING_STEPS + 1))[::-1]

    def _find_order(self, recent: list[str]) -> bool:
        if self._order.explains(recent):
            return True
        if not self._others:
            listed = self._order.names
            others = (sorted(listed, key=natural_order), sorted(listed), reversed(listed))
            self._others = [self._order, *map(_Order, others)]
        for order in self._others:
            if order.explains(recent):
                self._order = order
                return True
        return False


def _kind(name: str) -> str:
    """Give what a tensor's name has in common with its like in other layers."""
    return name.translate(_NO_DIGITS)
