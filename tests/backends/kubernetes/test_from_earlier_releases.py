"""`helm upgrade` from earlier releases' charts and images, which are built from the repository's history."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator.backends.local.engine_env import constraints_of
from tests.support.client import Answer, ask
from tests.support.cluster.programs import build_images
from tests.support.cluster.release import Release
from tests.support.load import errors, load
from tests.support.specs import linear_profile, model_section, shouting_tokenizer

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]


def built_from(commit, name, folder):
    """Its chart, and its images by their names."""
    archive = subprocess.run(["git", "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the repository's history")
    subprocess.run(["tar", "--extract", f"--directory={folder}"], input=archive.stdout, check=True)
    pins = [pin for pin in Path("constraints.txt").read_text().split() if not pin.startswith("kubernetes=")]
    (folder / "pins.txt").write_text("\n".join(pins))
    constraints = {"controller": folder / "pins.txt", "worker": constraints_of("mock")}
    has_its_own = (folder / "constraints.txt").exists()
    return folder / "helm/trimtab", build_images(folder / "images", folder, name, None if has_its_own else constraints)


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    return built_from("7661e17", "first", tmp_path_factory.mktemp("first-release"))


@pytest.fixture(scope="module")
def second_release(tmp_path_factory):
    return built_from("85fb62e", "second", tmp_path_factory.mktemp("second-release"))


@pytest.mark.usefixtures("first_release")  # which cannot be built once the cluster's network is entered
@pytest.mark.parametrize("name", ["bare", "keyed"])
def test_the_second_release_loses_no_request_with_keys_or_without_a_gateway(second_release, node, monkeypatch, name):
    chart, images = second_release
    node.images, one, release = node.images | images, {"replicas": 1}, Release(node, name)
    values = {"models": {"m": model_section(engine={"kind": "mock"}, pools={"aggregated": {"max": 1}})}}
    if name == "keyed":
        node.plane.kubectl(
            "create", "secret", "generic", "keys", *(f"--from-literal={one}={one}-key-1234" for one in ("web", "early"))
        )
        values["gateway"] = one | {"keysSecret": "keys"}
    monkeypatch.setenv("OPENAI_API_KEY", "web-key-1234")
    old = {"workerImage": "second-worker:1", "controller": one | {"image": "second-controller:1"}, "frontend": one}
    release.install(values | {"kubernetes": old}, chart=chart)
    service = "gateway" if name == "keyed" else "m"
    release.wait_until_answered(service, headers={"x-api-key": "web-key-1234"})
    before = {pod["metadata"]["name"] for pod in release.items("pods")}
    if name == "keyed":
        ask(release.url(service), "hello", 77, headers={"x-api-key": "early-key-1234"})
        release.wait_for(lambda: release.counted("--client=early") == (1, 77))
    # That release's frontends can lose a request that comes over a kept connection just as they leave.
    with load(release.url(service), 4, 100, 50, keeps_connections=name == "keyed") as outcomes:
        release.install(values | {"kubernetes": {"controller": one, "frontend": one}}, "--wait")
        release.wait_until_gone(before)
    assert not errors(outcomes) and not release.status()["problems"]
    assert release.counted("--client=early") == ((1, 77) if name == "keyed" else (0, 0))
    assert release.record_of(release.wait_until_answered("m", headers={"x-api-key": "web-key-1234"}))["model"] == "m"
    assert node.plane.helm("uninstall", name).returncode == 0


def test_no_request_fails_and_sizes_pins_and_rollouts_are_kept(first_release, node, tmp_path):
    def kept():
        models = release.status()["models"]
        pools = {
            (name, role): (pool["desired"], pool.get("pin"))
            for name in models
            for role, pool in models[name]["pools"].items()
        }
        return pools, {name: (model["share"], model.get("rollout", {}).get("phase")) for name, model in models.items()}

    def first_pods():
        return [pod for pod in release.items("pods") if pod["spec"]["containers"][0]["image"].startswith("first")]

    chart, images = first_release
    node.images = node.images | images
    node.plane.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce-")
    simulated = {"profile": linear_profile(tmp_path, 0.01, 20), "tokenizer": shouting_tokenizer(tmp_path / "words")}
    common = {
        "engine": {"kind": "mock"},
        "simulated": simulated,
        "targets": {"ttft": "9s", "itl": "1s"},
    }
    models = {"m": model_section(**common), "next": model_section(variantOf="m", pools={"aggregated": {}}, **common)}
    values = {"models": models, "gateway": {"replicas": 1}, "kubernetes": {"frontend": {"replicas": 1}}}
    settings = {"workerImage": "first-worker:1", "controller": {"image": "first-controller:1"}}
    release = Release(node, "old")
    release.install(values | {"kubernetes": values["kubernetes"] | settings}, chart=chart)
    release.wait_until_answered("gateway")
    assert release.command("pin", "decode=2", "--model=m").returncode == 0
    assert release.command("rollout", "next", "--steps=30,60", "--hold=1h", "--no-wait").returncode == 0
    release.wait_for(
        lambda: (
            kept()[1]["next"] == (0.3, "watching") and release.status()["models"]["m"]["pools"]["decode"]["ready"] == 2
        )
    )
    before, url, answer = kept(), release.url("gateway"), Answer()

    with ThreadPoolExecutor() as threads, load(url, 2, 100, 50) as outcomes:
        stream = threads.submit(ask, url, "hello", 4000, into=answer)
        release.wait_for(lambda: answer.text)
        release.install(values | {"kubernetes": values["kubernetes"] | {"waitFor": "accepted"}}, "--wait")
        assert not stream.done()
        release.wait_until_serving()
        release.wait_for(lambda: not first_pods(), 240)
        assert stream.result().usage["completion_tokens"] == 4000
    assert not errors(outcomes) and not release.streams_moved()
    assert kept() == before
    release.wait_for(lambda: not release.status()["problems"])
