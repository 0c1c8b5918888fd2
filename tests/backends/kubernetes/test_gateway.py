import json
import signal
import time
from functools import partial

import grpc
import httpx
import msgspec
import pytest
import yaml

from orchestrator.backends.kubernetes.names import digest
from orchestrator.backends.kubernetes.revisions import TRUSTED
from orchestrator.shared.outbox import Batch
from orchestrator.traffic.trace import read_trace
from tests.support import gateway_checks as checks
from tests.support.client import metric
from tests.support.cluster.release import Release
from tests.support.deployment import trimtab
from tests.support.gateway_checks import KEYS, post
from tests.support.jobs import batch_arguments, ids_in, write_rows
from tests.support.load import errors, load, repeatedly
from tests.support.usage import gateway_entry

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
SECRET = "/api/v1/namespaces/default/secrets"


@pytest.fixture(scope="module")
def installed(node, tmp_path_factory):
    release = Release(node, "edge")
    release.api.post(SECRET, json={"metadata": {"name": "keys"}, "stringData": KEYS}).raise_for_status()
    models = checks.models(tmp_path_factory.mktemp("profiles"))
    del models["bad"]
    models["other"]["batch"] = {}
    gateway = checks.LIMITS | {
        "keysSecret": "keys",
        "replicas": 1,
        "ingress": {"host": "llm.example.com", "tlsSecret": "tls"},
    }
    one = {"replicas": 1}
    release.install({"models": models, "gateway": gateway, "kubernetes": {"controller": one, "frontend": one}})
    release.wait_for(
        lambda: sum(found["status"].get("readyReplicas", 0) for found in release.items("deployments")) == 10, 240
    )
    release.wait_until_answered("gateway", model="other", headers=checks.bearer("alice"))
    return release


@pytest.fixture
def release(installed):
    """With every key, and a controller."""
    installed.node.has_room = lambda pod: True
    patch_keys(installed, stringData=KEYS)
    installed.wait_for(lambda: installed.status()["models"])
    installed.wait_until_answered("gateway", headers=checks.bearer("bob"))
    return installed


def patch_keys(release, **patch):
    headers = {"Content-Type": "application/merge-patch+json"}
    release.api.patch(f"{SECRET}/keys", json=patch, headers=headers).raise_for_status()


@pytest.mark.parametrize("check", [checks.check_models, checks.check_errors, checks.check_weights])
def test_models_errors_and_weights(release, check):
    check(release.url("gateway"))


def test_keys_are_in_no_config_map_and_only_a_gateway_gets_them(release):
    def answer_to(holder):
        own = (files.get(f"{holder}.key"), files.get(f"{holder}.crt"))
        name = [("grpc.ssl_target_name_override", "edge-controller")]
        with grpc.secure_channel(f"{host}:9001", grpc.ssl_channel_credentials(files["ca.crt"], *own), name) as channel:
            call = channel.stream_stream(
                "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources"
            )
            return call(iter([b""]), timeout=3).code().name

    assert KEYS["alice"] not in json.dumps([release.items(kind) for kind in ("configmaps", "deployments", "events")])
    files, host = release.secret("certificates"), release.address("controller").partition(":")[0]
    assert [*map(answer_to, ("nobody", "frontend", "gateway"))] == [
        "UNAVAILABLE",
        "PERMISSION_DENIED",
        "DEADLINE_EXCEEDED",
    ]


def test_a_report_from_a_stranger_is_not_counted(release):
    host = release.address("controller").partition(":")[0]
    batch = Batch("stranger", "gateway", 0, [gateway_entry(time.time(), "forged", status=400)])
    for scheme in ("http", "https"):
        with pytest.raises(httpx.TransportError):
            httpx.post(
                f"{scheme}://{host}:9002/reports", content=msgspec.msgpack.encode(batch), verify=False, trust_env=False
            )
    release.record_of(post(release.url("gateway")))
    assert release.command("requests", "forged").returncode == 1


def test_a_batch_goes_through_a_frontend_of_its_own(release, tmp_path):
    ids = write_rows(tmp_path, 30, model="other", max_tokens=4)
    run = trimtab(*batch_arguments(release.url("gateway"), tmp_path), env={"OPENAI_API_KEY": KEYS["alice"]})
    assert run.returncode == 0 and ids_in(tmp_path / "out.jsonl") == ids, run.stderr
    (pod,) = release.items("pods", component="batch")
    assert metric(f"http://{pod['status']['podIP']}:8000", "dynamo_frontend_requests_started_total") == 30


def test_usage_and_records_come_from_pods_and_outlive_the_controllers(release):
    def answered():
        run = release.command("usage", "--client=bob", "--model=other", "--json")
        return not run.returncode and json.loads(run.stdout)["total"]["output_tokens"]

    post(release.url("gateway"), "bob", {"x-request-id": "mine"}, model="other", max_tokens=3)
    release.wait_for(lambda: answered() == 3)
    (record,) = json.loads(release.command("requests", "mine", "--json").stdout)["requests"]
    assert record["decode_worker"].startswith("edge-other") and record["attains"] is not None
    old = release.leader()
    release.api.delete(f"/api/v1/namespaces/default/pods/{old}")
    release.wait_for(lambda: release.leader() not in (old, None, "") and answered() == 3)
    post(release.url("gateway"), "bob", model="other", max_tokens=4)
    release.wait_for(lambda: answered() == 7)


def test_traffic_is_recorded_from_pods(release, tmp_path):
    with repeatedly(lambda: post(release.url("gateway"), "alice", model="other", max_tokens=5), 0.5):
        run = release.command("record", "--for=4s", "--model=other", "--out", tmp_path / "trace.jsonl")
    assert run.returncode == 0, run.stderr
    assert {request.output_tokens for request in read_trace(tmp_path / "trace.jsonl").requests} == {5}


def test_a_stream_of_30_s_survives_new_weights_and_keys(release):
    revoke_bob = partial(patch_keys, release, data={"bob": None})
    checks.check_a_long_stream_survives_changes(release.url("gateway"), release.command, revoke_bob)


def test_clients_that_keep_their_connections_lose_nothing_when_frontends_and_the_gateway_are_replaced(
    release, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", KEYS["alice"])
    values = yaml.safe_load((release.plane.folder / "edge.yaml").read_text())
    values["models"]["other"]["engine"]["blockSize"], values["gateway"]["pod"] = 64, {"annotations": {"new": "yes"}}

    def names():
        pods = {pod["metadata"]["name"] for pod in release.items("pods")}
        return {name for name in pods if name.startswith(("edge-other", "edge-gateway"))}

    before = names()
    with load(release.url("gateway"), 5, 200, 100, model="other") as outcomes:
        release.install(values)
        release.wait_for(lambda: not names() & before, 240)
    assert not errors(outcomes)


def test_a_key_the_token_and_the_certificates_are_rotated_under_load(release, monkeypatch):
    def has_only_new_certificates():
        files = release.secret("certificates")
        return files.keys() == old.keys() and files["ca.crt"].count(b"BEGIN") == 1 and files["ca.crt"] != old["ca.crt"]

    def only_gateways_with_them_are_left():
        pods = release.items("pods", component="gateway")
        mark = digest({name: text.decode() for name, text in release.secret("certificates").items()}, 10)
        return {pod["metadata"]["annotations"][TRUSTED] for pod in pods} == {mark}

    url, new_key, old = release.url("gateway"), "sk-alice-new-0123456789", release.secret("certificates")
    patch_keys(release, stringData={"alice": f"{KEYS['alice']}\n{new_key}"})
    release.wait_for(lambda: post(url, headers={"Authorization": f"Bearer {new_key}"}).is_success)
    monkeypatch.setenv("OPENAI_API_KEY", new_key)
    with load(url, 3, 100, 50) as outcomes:
        patch_keys(release, stringData={"alice": new_key})
        release.wait_for(lambda: post(url).status_code == 401)
        release.plane.kubectl("patch", "secret", "edge-token", "--patch", '{"stringData": {"token": "the-next-token"}}')
        release.plane.kubectl("rollout", "restart", "deployment/edge-controller")
        release.wait_for(lambda: release.command("status").returncode == 0)
        release.plane.kubectl("delete", "secret", "edge-certificates")
        release.wait_for(has_only_new_certificates, 120)
        release.wait_for(only_gateways_with_them_are_left)
        release.wait_until_serving()
        assert release.record_of(post(url, "bob"))["decode_worker"]  # so both its reports have come
    assert not errors(outcomes) and release.command("status", "--check").returncode == 0


def test_a_frozen_gateway_is_started_again(release):
    (pod,) = (release.node.pods[pod["metadata"]["name"]] for pod in release.items("pods", component="gateway"))
    frozen = pod.process
    pod.send(signal.SIGSTOP)
    release.wait_for(lambda: release.phase() != "Serving")
    release.wait_for(lambda: pod.process is not frozen and release.phase() == "Serving")


def test_serving_and_keys_outlive_a_bad_entry_their_secret_and_the_controller_and_new_frontends_get_traffic(release):
    url = release.url("gateway")
    patch_keys(release, stringData={"bob": "suspended"})
    release.wait_for(lambda: post(url, "bob").status_code == 401 and "(bob)" in str(release.status()["problems"]))
    assert release.phase() == "Serving"
    release.api.delete(f"{SECRET}/keys")
    release.wait_until_gone(release.delete_pods("controller"))
    release.wait_for(lambda: "cannot be read" in str(release.status()["problems"]))
    release.wait_until_gone(release.delete_pods("gateway"))
    release.wait_until_answered("gateway", headers=checks.bearer("alice"))

    release.node.has_room = lambda pod: "controller" not in pod["metadata"]["name"]
    release.wait_until_gone(release.delete_pods("controller"))
    release.wait_until_gone(release.delete_pods("frontend"))
    release.wait_for(lambda: all(post(url).is_success for _ in range(30)))
    assert post(url, "bob").status_code == 401
    release.api.post(SECRET, json={"metadata": {"name": "keys"}, "stringData": KEYS}).raise_for_status()
