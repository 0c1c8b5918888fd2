"""What `check` makes of `cache.shared`, and what a change of it restarts and drops."""

import pytest

from orchestrator.backends.kubernetes import changes
from orchestrator.backends.kubernetes.names import ANY_RELEASE
from orchestrator.backends.kubernetes.objects import desired_state
from orchestrator.errors import InputError
from orchestrator.spec.load import read_document
from orchestrator.spec.model import Spec
from tests.support.specs import load_offline, model_section, write_spec


def cache(**shared):
    return {"cpu": "96Gi", "shared": shared}


@pytest.mark.parametrize(
    ("shared", "message"),
    [
        ({}, "set size, url"),
        ({"path": "kv"}, "caps the folder"),
        ({"url": "valkey://a", "path": "kv"}, "either"),
        ({"url": "http://a"}, "valkey://HOST"),
        ({"url": "redis://:hunter2@a:port"}, "valkey://HOST"),
        ({"size": 512}, "give a unit"),
        ({"size": "2Mi"}, "one block"),
        ({"size": "1Ti", "claim": "kv"}, "claim with path"),
    ],
)
def test_a_store_that_cannot_work_is_refused(tmp_path, shared, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_offline(tmp_path, cache=cache(**shared))
    assert "cache.shared" in str(refusal.value) and "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("gpu", "speed", "is_slower"), [("h100", 2, True), ("h100", 25, False), ("l4", 2, False)])
def test_check_says_when_loading_is_slower_than_computing(tmp_path, gpu, speed, is_slower):
    simulated = {"gpu": gpu, "sharedCacheGBps": speed}
    checked = load_offline(tmp_path, cache=cache(size="512Gi"), simulated=simulated, engine={"maxModelLen": 8192})
    assert any("slower than computing" in remark for remark in checked.remarks) == is_slower


@pytest.mark.parametrize(
    ("shared", "message"),
    [({"url": "valkey://:hunter2@a"}, "passwordSecret"), ({"path": "/kv", "size": "1Ti"}, "a folder of its own")],
)
def test_pods_get_no_password_in_the_open_and_no_folder_that_they_do_not_share(tmp_path, shared, message):
    with pytest.raises(InputError, match=message):
        desired_state(read_document(write_spec(tmp_path, cache=cache(**shared))), ANY_RELEASE)


@pytest.mark.parametrize(
    ("change", "restarts_workers", "drops"),
    [
        ({"cache": cache(size="512Gi", retention="1d")}, False, False),
        ({"cache": cache(size="400Gi")}, False, True),
        ({"cache": cache(size="1Ti")}, True, True),
        ({"engine": {"maxModelLen": 999}}, True, False),
        ({"engine": {"kvCacheDtype": "fp8"}}, True, True),
    ],
)
def test_an_upgrade_drops_the_shared_cache_only_with_its_servers_or_for_other_kv(change, restarts_workers, drops):
    old, new = (
        Spec.model_validate({"models": {"m": model_section(**{"cache": cache(size="512Gi")} | keys)}})
        for keys in ({}, change)
    )
    restarts = list(changes.restarts(old, new))
    assert bool(restarts) == restarts_workers
    assert ("shared" in {drop.tier for drop in changes.drops(old, new, restarts)}) == drops
