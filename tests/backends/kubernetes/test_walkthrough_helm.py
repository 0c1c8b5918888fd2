"""The Helm commands of docs/walkthrough.md, against a real API server. It has no node, so no pod starts."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

pytestmark = [pytest.mark.slow, pytest.mark.cluster]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)


def helm(plane, command):
    """Without `--wait`, which would wait for pods."""
    run = plane.helm(*(word for word in shlex.split(command)[1:] if word != "--wait"))
    assert run.returncode == 0, f"{command}\n{run.stderr}"


def installed_model(plane):
    (document,) = json.loads(plane.kubectl("get", "configmap/trimtab-spec", "-o", "json"))["data"].values()
    return yaml.safe_load(document)["models"]["assistant"]


def test_helm_installs_upgrades_and_removes_the_planned_spec(plane, tmp_path, monkeypatch):
    page = Path("docs/walkthrough.md").read_text()
    planned, images = blocks(page, "yaml")  # tests/e2e/test_walkthrough.py proves that `plan` writes the first
    install, upgrade, uninstall = (block for block in blocks(page, "sh") if block.startswith("helm "))
    (tmp_path / "helm").symlink_to(Path("helm").resolve())
    monkeypatch.chdir(tmp_path)
    Path("trimtab-plan").mkdir()
    Path("trimtab-plan/images.yaml").write_text(images)
    Path("trimtab-plan/v1.yaml").write_text(planned)
    Path("trimtab-plan/v2.yaml").write_text(planned.replace("maxModelLen: 16384", "maxModelLen: 32768"))

    helm(plane, install)
    assert installed_model(plane) == yaml.safe_load(planned)["models"]["assistant"]
    image = plane.kubectl("get", "deployment/trimtab-controller", "-o", "jsonpath={..containers[0].image}")
    assert image == yaml.safe_load(images)["kubernetes"]["controller"]["image"]

    helm(plane, upgrade)
    assert installed_model(plane)["engine"] == {"maxModelLen": 32768}

    helm(plane, uninstall)
    assert not plane.kubectl("get", "deployments", "-o", "name")
