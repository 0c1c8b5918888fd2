"""The client through which LMCache's server uses the shared tier, as one of its `native_plugin` adapters.

The tier is only a cache. Whatever a store does, each call here ends by a deadline, and a failure is a miss. A store
that has failed is left alone until it answers a probe again.
"""

import hashlib
import itertools
import json
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from orchestrator.shared.worker_api import (
    SHARED_CACHE_CHUNKS,
    SHARED_CACHE_FAULT,
    SHARED_CACHE_PASSWORD,
    SHARED_CACHE_URLS,
    shared_cache_deadline_s,
)

from ..lifecycle import Settings
from .folder import Folder
from .store import Refusal, Store
from .valkey import Valkey

_CONFIG = "TRIMTAB_SHARED_TIER"
_THREADS = {"find": 4, "load": 8, "save": 4}  # apart, so that a lookup never waits for a transfer
_PROBE_S, _PROBE_KEPT_S = 1, 5
_PAUSE_PER_TIDYING = 20  # so that scanning a huge folder takes a twentieth of a core
Completion = tuple[int, bool, str, list[bool]]  # as LMCache takes it: the call's number, success, an error, the results


@dataclass(frozen=True)
class Config:
    scope: str  # of the model
    identity: str  # of all that gives its KV a meaning
    path: str | None  # of the folder, if the store is one
    settings: str | None  # the file of those that may change

    def export(self) -> None:
        """To LMCache's server, which is started next. It would log parameters that it is given."""
        os.environ[_CONFIG] = json.dumps(asdict(self))

    def stores(self) -> list[Store]:
        if self.path:
            return [Folder(Path(self.path), self.scope)]
        urls, password = json.loads(os.environ[SHARED_CACHE_URLS]), os.environ.get(SHARED_CACHE_PASSWORD)
        return [Valkey(url, password, self.scope) for url in urls]


@dataclass
class _Shard:
    store: Store
    fault: str | None = None
    is_silent: bool = False  # then it is not asked


class SharedTier(Collector):
    def __init__(self, config: Config | None = None) -> None:
        """LMCache gives it no `config`, and it then shows its metrics on LMCache's page."""
        self._config = config or Config(**json.loads(os.environ[_CONFIG]))
        self._shards = [_Shard(store) for store in self._config.stores()]
        self._settings = Settings(0, 0, None, Path(self._config.settings) if self._config.settings else None).now()
        self._threads = {kind: ThreadPoolExecutor(count) for kind, count in _THREADS.items()}
        self._event, self._numbers = os.eventfd(0, os.EFD_NONBLOCK), itertools.count()
        self._completed: list[Completion] = []
        self._chunks = {"load": 0, "save": 0}
        self._lock, self._closed = threading.Lock(), threading.Event()
        for shard, chore in itertools.product(self._shards, (self._keep_probing, self._keep_tidying)):
            threading.Thread(target=chore, args=[shard], daemon=True).start()
        if not config:
            REGISTRY.register(self)

    def event_fd(self) -> int:
        return self._event

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        def find(store: Store, names: list[str], deadline_s: float) -> list[bool]:
            return store.find(names, deadline_s)

        names, places = list(map(self._name, keys)), dict[int, list[int]]()
        for place, name in enumerate(names):
            places.setdefault(self._shard_of(name), []).append(place)
        parts = [(shard, own, partial(find, names=[names[at] for at in own])) for shard, own in places.items()]
        return self._submit("find", len(keys), 0, parts)

    def submit_batch_get(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> int:
        def load(store: Store, name: str, buffer: memoryview, deadline_s: float) -> list[bool]:
            return [store.load(name, buffer, deadline_s)]

        return self._transfer("load", load, keys, buffers)

    def submit_batch_set(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> int:
        def save(store: Store, name: str, buffer: memoryview, deadline_s: float) -> list[bool]:
            store.save(name, buffer, self._settings.shared_retention_s, deadline_s)
            return [True]

        return self._transfer("save", save, keys, buffers)

    def drain_completions(self) -> list[Completion]:
        with self._lock, suppress(BlockingIOError):
            completed, self._completed = self._completed, []
            os.eventfd_read(self._event)
        return completed

    def close(self) -> None:
        self._closed.set()
        for threads in self._threads.values():
            threads.shutdown()
        os.close(self._event)

    def collect(self) -> Iterator[Metric]:
        chunks = CounterMetricFamily(SHARED_CACHE_CHUNKS, "Loaded from and saved to the shared tier", labels=["call"])
        faults = GaugeMetricFamily(SHARED_CACHE_FAULT, "1 while a store fails", labels=["store", "cause"])
        for call, count in self._chunks.items():
            chunks.add_metric([call], count)
        for name, fault in {shard.store.name: shard.fault for shard in self._shards if shard.fault}.items():
            faults.add_metric([name, fault], 1)
        yield from (chunks, faults)

    def _name(self, key: str) -> str:
        """LMCache's key has the model's path, the rank, the tokens' hash, and a salt for the client and the adapter.

        The path says nothing of the weights, so the identity takes its place.
        """
        return hashlib.sha256(f"{self._config.identity}@{key.partition('@')[2]}".encode()).hexdigest()

    def _shard_of(self, name: str) -> int:
        return zlib.crc32(name.encode()) % len(self._shards)

    def _transfer(
        self, kind: str, work: Callable[..., list[bool]], keys: Sequence[str], buffers: Sequence[memoryview]
    ) -> int:
        parts = [
            (self._shard_of(name), [place], partial(work, name=name, buffer=buffer.cast("B")))
            for place, (name, buffer) in enumerate(zip(map(self._name, keys), buffers, strict=True))
        ]
        return self._submit(kind, len(keys), sum(buffer.nbytes for buffer in buffers), parts)

    def _submit(
        self, kind: str, count: int, size_bytes: int, parts: Sequence[tuple[int, list[int], Callable[..., list[bool]]]]
    ) -> int:
        """Each part is a shard, the places of its results, and its work. The call completes with the last of them."""
        number, deadline_s = next(self._numbers), time.monotonic() + shared_cache_deadline_s(size_bytes)
        results, left = [False] * count, len(parts)

        def finish(places: list[int], done: Future[list[bool]]) -> None:
            nonlocal left
            with self._lock:
                for place, result in zip(places, [] if done.exception() else done.result(), strict=False):
                    results[place] = result
                left -= 1
                if not left:
                    self._complete(kind, number, results)

        for shard, places, work in parts:
            future = self._threads[kind].submit(self._attempt, self._shards[shard], work, deadline_s)
            future.add_done_callback(partial(finish, places))
        if not parts:
            with self._lock:
                self._complete(kind, number, results)
        return number

    def _complete(self, kind: str, number: int, results: list[bool]) -> None:
        if kind in self._chunks:
            self._chunks[kind] += sum(results)
        self._completed.append((number, kind != "save" or all(results), "", results))
        os.eventfd_write(self._event, 1)

    def _attempt(self, shard: _Shard, work: Callable[..., list[bool]], deadline_s: float) -> list[bool]:
        if shard.is_silent or time.monotonic() >= deadline_s:
            return []
        try:
            return work(shard.store, deadline_s=deadline_s)
        except OSError as error:
            shard.is_silent = not isinstance(error, Refusal)
            return []

    def _keep_probing(self, shard: _Shard) -> None:
        """With a write, so that a store which is full or read-only shows too."""
        while not self._closed.is_set():
            self._settings = self._settings.now()
            try:
                shard.store.save("probe", memoryview(b"1"), _PROBE_KEPT_S, time.monotonic() + shared_cache_deadline_s())
                shard.fault, shard.is_silent = None, False
            except OSError as error:
                shard.fault, shard.is_silent = error.strerror or str(error), not isinstance(error, Refusal)
            self._closed.wait(_PROBE_S)

    def _keep_tidying(self, shard: _Shard) -> None:
        pause_s = 0.0
        while not self._closed.wait(pause_s):
            began_s = time.monotonic()
            with suppress(OSError):  # the probe tells of it
                shard.store.tidy(self._settings.shared_bytes, self._settings.shared_retention_s)
            pause_s = max(_PROBE_S, (time.monotonic() - began_s) * _PAUSE_PER_TIDYING)
