"""Runs the engine's steps. Over several ranks, the first passes each step's orders to the rest."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from ..devices import Ranks
from ..engine import Engine, SamplingParams, StreamOutput

Key: TypeAlias = tuple[int, int]  # a job's number, and the place of a prompt in it
News: TypeAlias = list[tuple[Key, StreamOutput | ValueError]]

_IDLE_SECONDS = 1  # the other ranks give up after waiting 30 for the first


class _Add(NamedTuple):
    key: Key
    prompt: list[int]
    params: SamplingParams


class _Abort(NamedTuple):
    key: Key


_Order: TypeAlias = _Add | _Abort | None  # None ends the run


class Driver:
    """Any thread may leave an order. Only `run` changes the engine, since ranks must agree on the
    order of their calls."""

    def __init__(self, engine: Engine, ranks: Ranks) -> None:
        self.engine, self._ranks = engine, ranks
        self._orders = queue.SimpleQueue[_Order]()
        self._ids: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}

    def add(self, key: Key, prompt: list[int], params: SamplingParams) -> None:
        self._orders.put(_Add(key, prompt, params))

    def abort(self, key: Key) -> None:
        self._orders.put(_Abort(key))

    def stop(self) -> None:
        self._orders.put(None)

    def run(self, report: Callable[[News], object] = lambda news: None) -> None:
        while True:
            news: News = []
            orders = self._take_orders() if self._ranks.rank == 0 else []
            for order in self._ranks.from_first(orders):
                if order is None:
                    return
                try:
                    self._obey(order)
                except ValueError as error:  # the cache could never hold it
                    news.append((order.key, error))
            for item in self.engine.step() if self._keys else ():
                news.append((self._keys[item.request_id], item))
                if item.result:
                    del self._ids[self._keys.pop(item.request_id)]
            if news:
                report(news)

    def _take_orders(self) -> list[_Order]:
        orders: list[_Order] = []
        with contextlib.suppress(queue.Empty):
            orders.append(self._orders.get(block=not self._keys, timeout=_IDLE_SECONDS))
            orders += [self._orders.get_nowait() for _ in range(self._orders.qsize())]
        return orders

    def _obey(self, order: _Add | _Abort) -> None:
        if isinstance(order, _Add):
            request_id = self.engine.add_request(order.prompt, order.params)
            self._ids[order.key], self._keys[request_id] = request_id, order.key
        elif order.key in self._ids:
            self.engine.abort(self._ids[order.key])
