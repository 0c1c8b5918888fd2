import json
import re
from pathlib import Path

import pytest

from orchestrator.backends.kubernetes.commits import PATIENCE_S, CommitFinder
from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.kubernetes.objects import model_objects
from orchestrator.backends.kubernetes.revisions import Group
from orchestrator.sources.mock_tokenizer import write_tokenizer
from orchestrator.spec.model import Spec
from tests.support.cluster.network import NODE_IP
from tests.support.cluster.release import Release as Installed
from tests.support.hub import running_hub
from tests.support.specs import model_section, shouting_tokenizer

PARTS = {"adapters": {"a": "org/a@main"}, "vision": {"projectors": {"p": "org/p"}}}
REPOSITORIES = {"org/m": "config.json", "org/a": "adapter_config.json", "org/p": "projector.json"}


def spec_of(**keys):
    return Spec.model_validate({"models": {"m": model_section(**{"source": "org/m"} | keys)}})


def deploy(finder, spec, running=None):
    """The objects that a controller applies, or None if it waits."""
    commits = finder.commits_of("r", running or {}, spec.models["m"])
    return None if commits is None else model_objects(Release("r", "n"), spec, "m", commits)


def as_running(objects):
    return {
        component: Group({"annotations": body["metadata"].get("annotations", {})})
        for component, body in objects.deployments.items()
    }


def commit_all(hub, text):
    return {f"{name}@{hub.commit(name, {config: text})}" for name, config in REPOSITORIES.items()}


def test_every_worker_names_the_commits_and_the_revision_is_the_one_that_render_prints(hub):
    spec, pinned = spec_of(**PARTS), commit_all(hub, "old")
    objects = deploy(CommitFinder(), spec)
    for role in ("prefill", "decode"):
        assert set(re.findall(r"org/[\w@]+", json.dumps(objects.deployments[role]["spec"]))) == pinned
    assert objects.revision == model_objects(Release("r", "n"), spec, "m").revision


@pytest.mark.parametrize("is_up", [True, False])
def test_a_new_controller_changes_no_pod_whatever_the_hub_does(hub, is_up):
    spec = spec_of(**PARTS)
    commit_all(hub, "old")
    first = deploy(CommitFinder(), spec)
    commit_all(hub, "new")
    hub.is_up, successor = is_up, CommitFinder()
    assert deploy(successor, spec, as_running(first)) == first
    assert successor.problem("r", as_running(first), spec.models["m"]) is None


def test_a_new_revision_waits_out_a_short_outage(hub):
    commit, spec, finder = hub.commit("org/m", {"config.json": "{}"}), spec_of(), CommitFinder(lambda: 0)
    hub.is_up = False
    assert deploy(finder, spec) is None and "waits up to" in finder.problem("r", {}, spec.models["m"])
    hub.is_up = True
    assert f"--fetch=org/m@{commit}" in json.dumps(deploy(finder, spec).deployments)


def test_without_a_hub_a_revision_starts_unpinned_says_so_and_is_not_restarted_when_the_hub_is_back(hub):
    hub.commit("org/m", {"config.json": "{}"})
    hub.is_up, spec, now_s = False, spec_of(), 0
    finder = CommitFinder(lambda: now_s)
    assert deploy(finder, spec) is None
    now_s = PATIENCE_S
    unpinned = deploy(finder, spec)
    assert unpinned == model_objects(Release("r", "n"), spec, "m")
    hub.is_up = True
    for controller in (finder, CommitFinder()):
        assert deploy(controller, spec, as_running(unpinned)) == unpinned
        assert "org/m is not pinned" in controller.problem("r", as_running(unpinned), spec.models["m"])


def test_workers_that_are_offline_are_not_given_a_commit_that_their_cache_may_lack(hub):
    hub.commit("org/m", {"config.json": "{}"})
    spec = spec_of(engine={"env": {"HF_HUB_OFFLINE": "1"}})
    objects = deploy(CommitFinder(lambda: 0), spec)
    assert objects == model_objects(Release("r", "n"), spec, "m")


@pytest.mark.parametrize("keys", [{"source": f"org/m@{'1' * 40}"}, {"source": "/m"}, {"engine": {"kind": "mock"}}])
def test_a_named_commit_a_folder_and_mock_need_no_hub(keys):
    spec, finder = spec_of(**keys), CommitFinder()
    objects = deploy(finder, spec)
    assert objects and finder.problem("r", as_running(objects), spec.models["m"]) is None


@pytest.mark.cluster
def test_a_pod_that_starts_after_a_new_commit_and_a_new_controller_loads_the_revisions_files(node, tmp_path):
    def files_of(folder):
        return {path.name: path.read_text() for path in Path(folder).iterdir()}

    def loaded():
        return [path.name for path in node.folder.glob("pins-m-aggregated-*/var/cache/models/hub/*/snapshots/*")]

    with running_hub(NODE_IP) as hub:
        first = hub.commit("org/m", files_of(shouting_tokenizer(tmp_path / "old")))
        engine = {"kind": "mock", "env": {"HF_ENDPOINT": hub.url}}
        model = model_section(engine=engine, pools={"aggregated": {}}, simulated={"tokenizer": "org/m"})
        values = {"models": {"m": model}, "kubernetes": {"controller": {"replicas": 1}, "frontend": {"replicas": 1}}}
        release = Installed(node, "pins")
        release.install(values)
        assert release.wait_until_answered().text.isupper()
        (worker,), leader = release.items("pods", component="aggregated"), release.leader()
        hub.commit("org/m", files_of(write_tokenizer(tmp_path / "new")))
        release.api.delete(f"/api/v1/namespaces/default/pods/{leader}")
        release.wait_for(lambda: release.leader() not in (leader, None, ""))
        model["pools"]["aggregated"]["min"] = 2
        release.install(values)
        release.wait_for(lambda: len(loaded()) == 2)
        assert loaded() == [first, first]
        assert worker["metadata"]["uid"] in [pod["metadata"]["uid"] for pod in release.items("pods")]
        assert not release.status()["problems"]
