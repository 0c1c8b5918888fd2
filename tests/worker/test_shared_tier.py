"""The shared tier's client against a real Valkey and a real folder, while each is broken in turn."""

import json
import os
import random
import signal
from contextlib import ExitStack

import pytest

from orchestrator.shared.worker_api import SHARED_CACHE_URLS
from orchestrator.worker.shared_cache.folder import Folder
from orchestrator.worker.shared_cache.tier import Config
from tests.support.shared_tier import Caller
from tests.support.valkey import valkey
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow
MIB = 2**20
CHUNK = random.Random(0).randbytes(3 * MIB + 5)


@pytest.fixture
def server():
    with valkey(32 * MIB) as server:
        yield server


@pytest.fixture
def worker(server, tmp_path, monkeypatch):
    """Makes one worker's client."""

    def make(kind="valkey", scope="model", identity="weights", urls=None):
        monkeypatch.setenv(SHARED_CACHE_URLS, json.dumps(urls or [server.url]))
        config = Config(scope, identity, str(tmp_path / "kv") if kind == "folder" else None, str(tmp_path / "settings"))
        caller = Caller(config)
        caller.stores = config.stores()
        stack.callback(caller.tier.close)
        return caller

    with ExitStack() as stack:
        yield make


@pytest.mark.parametrize("kind", ["valkey", "folder"])
def test_a_chunk_reaches_workers_of_the_same_identity_and_no_other(worker, kind):
    assert worker(kind).save({"a": CHUNK, "b": b"\r\n"}) == [True, True]
    same = worker(kind)
    assert same.find("a", "absent", "b") == [True, False, True] and same.find() == []
    assert (same.load("a", len(CHUNK)), same.load("b", 2), same.load("absent", 2)) == (CHUNK, b"\r\n", None)
    assert same.load("a", len(CHUNK) - 1) is None and same.load("a", len(CHUNK)) == CHUNK
    assert worker(kind, identity="other").find("a") == worker(kind, scope="other").find("a") == [False]


@pytest.mark.parametrize("kind", ["valkey", "folder"])
def test_a_purge_takes_all_of_the_models_kv_and_nothing_else(worker, server, kind):
    old, new, other = worker(kind, identity="old"), worker(kind), worker(kind, scope="other")
    server.call("set", "somebodys", "value")
    for caller in (old, new, other):
        caller.save({"a": b"1"})
    new.stores[0].purge()
    assert [caller.find("a") for caller in (old, new, other)] == [[False], [False], [True]]
    assert server.call("get", "somebodys") == "value"


@pytest.mark.parametrize("kind", ["valkey", "folder"])
def test_a_new_retention_covers_what_is_there_and_what_comes(worker, tmp_path, kind):
    caller = worker(kind)
    caller.save({"before": b"1"})
    (tmp_path / "settings").write_text('{"shared_retention_s": 0.5}')
    wait_for(lambda: caller.find("before") == [False])
    assert caller.save({"after": b"1"}) == [True]
    wait_for(lambda: caller.find("after") == [False])


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_store_that_is_out_gives_misses_and_hits_resume_by_themselves(worker, server, fault):
    caller = worker()
    caller.save({"a": CHUNK})
    server.kill() if fault == "killed" else server.process.send_signal(signal.SIGSTOP)
    assert (caller.load("a", len(CHUNK)), caller.find("a"), caller.save({"b": CHUNK})) == (None, [False], [False])
    assert f"127.0.0.1:{server.port}" in wait_for(caller.faults) and "word" not in caller.faults()
    server.start() if fault == "killed" else server.process.send_signal(signal.SIGCONT)
    wait_for(lambda: not caller.faults() and caller.save({"b": CHUNK}) == [True])
    assert caller.load("b", len(CHUNK)) == CHUNK


def test_a_full_store_evicts_and_one_that_may_not_is_reported_and_still_read(worker, server):
    caller = worker()
    for index in range(20):
        assert caller.save({index: CHUNK}) == [True]
    assert 0 < sum(caller.find(*range(20))) < 12
    kept = caller.find(*range(20)).index(True)
    server.call("config", "set", "maxmemory-policy", "noeviction", "maxmemory", "2mb")
    assert "OOM" in wait_for(caller.faults)
    assert caller.save({"more": CHUNK}) == [False] and caller.load(kept, len(CHUNK)) == CHUNK


def test_a_wrong_password_is_named(worker, server):
    caller = worker(urls=[f"redis://:guess@127.0.0.1:{server.port}"])
    assert "WRONGPASS" in wait_for(caller.faults) and caller.find("a") == [False]


def test_chunks_are_spread_over_the_shards_and_one_that_is_out_takes_only_its_own(worker, server):
    with valkey() as second:
        caller = worker(urls=[server.url, second.url])
        assert all(caller.save(dict.fromkeys(range(40), b"1")))
    assert 10 < sum(caller.find(*range(40))) < 30


def test_a_folder_that_hangs_gives_a_miss_and_never_writes_to_the_buffer_later(worker, tmp_path):
    caller = worker("folder")
    caller.save({"a": b"12"})
    (file,) = (path for path in tmp_path.glob("kv/*/*.kv") if path.stem != "probe")
    file.unlink()
    os.mkfifo(file)
    assert caller.load_into({"a": (buffer := bytearray(2))}) == [False]
    file.write_bytes(b"12")  # the read that was left behind now ends
    wait_for(lambda: caller.save({"b": b"1"}) == [True])
    assert buffer == bytes(2)


def test_one_janitor_holds_a_folders_cap_and_keeps_what_was_used_last(tmp_path):
    first, second = Folder(tmp_path, "model"), Folder(tmp_path, "model")
    never = float("inf")
    for index in range(10):
        (first, second)[index % 2].save(str(index), memoryview(bytes(100)), None, never)
        os.utime(tmp_path / "model" / f"{index}.kv", (index, index))
    second.find(["0"], never)
    first.tidy(10_000, None)
    second.tidy(500, None)
    assert len(list(tmp_path.glob("model/*.kv"))) == 10
    del first  # its worker has left
    second.tidy(500, None)
    assert {path.stem for path in tmp_path.glob("model/*.kv")} == {"0", "7", "8", "9"}
