"""Usage in real PostgreSQL: the chart's own, and a user's. The tests follow one release through its life."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import ask
from tests.support.cluster.network import NODE_IP
from tests.support.cluster.release import Release
from tests.support.load import repeatedly
from tests.support.postgres import postgres
from tests.support.specs import model_section

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
MODELS = {"m": model_section(engine={"kind": "mock"}, pools={"aggregated": {"max": 2}})}


def values(replicas=1, **kubernetes):
    one = {"replicas": 1}
    return {
        "models": MODELS,
        "gateway": {"replicas": replicas},
        "kubernetes": {"controller": {"replicas": replicas}, "frontend": one, **kubernetes},
    }


def problems(release):
    return " ".join(release.status()["problems"])


def test_no_request_goes_uncounted_without_storage_a_database_or_a_leader_and_usage_outlives_the_release(node):
    release, answers = Release(node, "books"), []

    def send():
        answers.append(ask(release.url(), "hello", 5))

    def wait_until_all_are_counted():
        release.wait_for(lambda: release.counted() == (len(answers), 5 * len(answers)))

    node.has_storage = False
    release.install(values(replicas=2), "--wait")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: send(), range(8)))
    assert "storage class" in problems(release) and "unbound" in release.command("usage").stderr
    assert release.command("pin", "aggregated=2").returncode == 0
    release.wait_for(lambda: release.replicas("aggregated") == [2])
    node.has_storage = True
    wait_until_all_are_counted()

    with repeatedly(send, 0.1):
        node.pods["books-database-0"].send(signal.SIGKILL)
        frozen = node.pods[leader := release.leader()]
        frozen.send(signal.SIGSTOP)
        release.wait_for(lambda: release.leader() not in (leader, None, ""))
        frozen.send(signal.SIGCONT)
        gateway = release.items("pods", component="gateway")[0]["metadata"]["name"]
        release.api.delete(f"/api/v1/namespaces/default/pods/{gateway}")
        release.wait_until_gone({gateway})
    wait_until_all_are_counted()
    assert "Gap" not in release.command("usage").stdout

    assert node.plane.helm("uninstall", "books").returncode == 0
    release.wait_for(lambda: not release.items("pods") and not release.items("secrets"), 180)
    release.install(values(), "--wait")
    send()
    wait_until_all_are_counted()


def test_a_users_own_postgres_takes_the_place_of_the_charts(node):
    release = Release(node, "books")
    with postgres(NODE_IP) as server:
        release.install(values(databaseSecret="usage-db"))
        release.wait_for(lambda: "usage-db of kubernetes.databaseSecret does not exist" in problems(release))
        answer = release.wait_until_answered()
        node.plane.kubectl("create", "secret", "generic", "usage-db", f"--from-literal=url={server.url()}\n")
        assert release.record_of(answer)["output_tokens"] == 5
        release.wait_for(lambda: not problems(release) and not release.items("pods", component="database"))
        assert "hunter2" not in release.events()
