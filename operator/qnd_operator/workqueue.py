"""A queue of keys that holds each key once and never hands one to two workers."""

import asyncio
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

FIRST_RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 8.0


class WorkQueue(Generic[Key]):
    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._taken: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._retry_delays: dict[Key, float] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: Key) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._taken:
                self._ready.put_nowait(key)

    async def take(self) -> Key:
        key = await self._ready.get()
        self._wanted.remove(key)
        self._taken.add(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        return key

    def done(self, key: Key, *, again_in: float | None = None) -> None:
        self._retry_delays.pop(key, None)
        self._release(key, again_in)

    def failed(self, key: Key) -> None:
        """Try again, later each time."""
        delay = self._retry_delays.get(key, FIRST_RETRY_SECONDS)
        self._retry_delays[key] = min(2 * delay, MAX_RETRY_SECONDS)
        self._release(key, delay)

    def _release(self, key: Key, delay: float | None) -> None:
        self._taken.remove(key)
        if key in self._wanted:
            self._ready.put_nowait(key)
        elif delay is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
