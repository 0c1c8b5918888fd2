"""A source in a real MLflow server, which runs inside the cluster's network."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from orchestrator.distill.publishing import Destination
from orchestrator.sources.mock_tokenizer import write_tokenizer
from tests.support.client import ask
from tests.support.cluster.network import NODE_IP
from tests.support.cluster.release import Release
from tests.support.registries import RESULT, mlflow_program, running_mlflow
from tests.support.specs import model_section, shouting_tokenizer

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="session")
def program(images):
    """Installed before the cluster's network, which has no way out, is entered."""
    path = os.pathsep.join([str(Path(sys.executable).parent), str(Path(find_uv_bin()).parent), os.environ["PATH"]])
    for image in ("trimtab-controller", "trimtab-worker"):
        command = ["sh", "docker/add-registries.sh", images[image].parent, "mlflow"]
        subprocess.run(command, env=os.environ | {"PATH": path}, check=True)
        subprocess.run([images[image].parent / "registries/bin/python", "-c", "import mlflow"], check=True)
    return mlflow_program()


def test_a_revision_waits_for_its_alias_and_all_its_workers_load_that_version(program, node, tmp_path, monkeypatch):
    with running_mlflow(program, tmp_path, NODE_IP) as settings:
        node.plane.kubectl(
            "create", "secret", "generic", "mlflow", *(f"--from-literal={k}={v}" for k, v in settings.items())
        )
        model = model_section(
            engine={"kind": "mock"}, pools={"aggregated": {}}, simulated={"tokenizer": "models:/m@live"}
        )
        one_each = {"controller": {"replicas": 1}, "frontend": {"replicas": 1}}
        release = Release(node, "aliased")
        release.install({"models": {"m": model}, "kubernetes": one_each | {"registrySecret": "mlflow"}})
        release.wait_for(
            lambda: re.search("waits for its registry: models:/m@live: .*not found", release.events()), 180
        )
        assert not release.items("pods", component="aggregated")

        monkeypatch.setenv("MLFLOW_TRACKING_URI", settings["MLFLOW_TRACKING_URI"])
        destination = Destination.of(None, "models:/m@live")
        destination.send(Path(shouting_tokenizer(tmp_path / "old")), RESULT)
        assert release.wait_until_answered().text.isupper()
        destination.send(write_tokenizer(tmp_path / "new"), RESULT)
        assert release.command("pin", "aggregated=2").returncode == 0
        answers = {}

        def both_have_answered():
            answer = ask(release.url(), "hello", 5)
            answers[release.record_of(answer)["decode_worker"]] = answer.text
            return len(answers) == 2

        release.wait_for(both_have_answered, 180)
        status = release.status()
        assert all(text.isupper() for text in answers.values()) and not status["problems"]
        assert status["models"]["m"]["versions"] == {"models:/m@live": "models:/m/1"}
