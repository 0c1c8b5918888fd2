"""The commands of docs/walkthrough.md, taken from the page and run in its order."""

import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.deployment import running, trimtab

pytestmark = pytest.mark.slow

PAGE = Path("docs/walkthrough.md")
TRIMTAB = "uv run trimtab "


def blocks(section, language):
    text = PAGE.read_text().partition(f"\n## {section}. ")[2].partition("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def commands(section):
    """Callers unpack the list, so a command that is added to the page fails the test until it is run here."""
    return "".join(blocks(section, "sh")).replace("\\\n", "").splitlines()


class Terminal:
    """A reader's shell. Once it has a deployment, that one's free ports stand in for the page's default ones."""

    def __init__(self, folder):
        self.folder, self.deployment = folder, None

    def run(self, command):
        env = {"no_proxy": "127.0.0.1"}
        if self.deployment:
            command = command.replace("http://127.0.0.1:8000", self.deployment.url)
            command = command.replace("127.0.0.1:9000", self.deployment.controller)
            env["TRIMTAB_CONTROLLER"] = self.deployment.controller
        if command.startswith(TRIMTAB):
            run = trimtab(*shlex.split(command.removeprefix(TRIMTAB)), env=env, cwd=self.folder)
        else:
            run = subprocess.run(
                command, shell=True, env=os.environ | env, cwd=self.folder, capture_output=True, text=True, timeout=60
            )
        assert run.returncode == 0, f"{command}\n{run.stdout}\n{run.stderr}"
        return run.stdout

    def read(self, path):
        return (self.folder / path).read_text()


def look_at_the_inputs(terminal):
    for command in commands(1):
        shown = terminal.run(command).splitlines()
        assert shown and all(line in PAGE.read_text() for line in shown if not line.startswith("#"))


def plan(terminal):
    (command,) = commands(2)
    terminal.run(command)
    (shown,) = blocks(2, "yaml")
    assert yaml.safe_load(terminal.read("trimtab-plan/spec.yaml")) == yaml.safe_load(shown)


def load_test(terminal):
    """Returns the number of requests. Whether they met the targets depends on how busy this machine is."""
    (command,) = commands(4)
    terminal.run(command)
    result = json.loads(terminal.read("trimtab-bench/result.json"))
    assert result["engine"] == "mock" and result["requests"] > 40 and result["failed"] == 0
    return result["requests"]


def workers(deployment):
    return {*deployment.workers("prefill", None), *deployment.workers("decode", None)}


def context_length(deployment):
    return httpx.get(f"{deployment.url}/v1/models").json()["data"][0]["context_window"]


def upgrade(terminal, requests):
    keep_old, write_new, check, replace, status, usage = commands(5)
    deployment = terminal.deployment
    old_workers = workers(deployment)
    assert len(old_workers) == 3 and context_length(deployment) == 16384

    terminal.run(keep_old)
    terminal.run(write_new)
    restarts = [line for line in terminal.run(check).splitlines() if line.startswith("Restarts")]
    assert len(restarts) == 3 and all("engine.maxModelLen" in line for line in restarts)

    terminal.run(replace)
    deployment.wait_for(lambda: not old_workers & workers(deployment), 120)
    assert context_length(deployment) == 32768

    def has_one_revision():
        model = json.loads(terminal.run(f"{status} --json"))["models"]["assistant"]
        return model["revisions"] == 1 and model

    pools = deployment.wait_for(has_one_revision)["pools"]
    assert {role: pool["ready"] for role, pool in pools.items()} == {"prefill": 2, "decode": 1}
    assert re.search(rf"assistant +{requests} +0 ", terminal.run(usage))


def test_a_reader_gets_from_a_trace_to_an_upgraded_deployment(tmp_path):
    (tmp_path / "examples").symlink_to(Path("examples").resolve())
    terminal = Terminal(tmp_path)
    look_at_the_inputs(terminal)
    plan(terminal)

    copy, up, ask = commands(3)
    terminal.run(copy)
    verb, spec, *flags = shlex.split(up.removeprefix(TRIMTAB))
    assert verb == "up"
    with running(tmp_path / spec, *flags) as deployment:
        terminal.deployment = deployment
        assert json.loads(terminal.run(ask))["usage"]["completion_tokens"] == 5
        upgrade(terminal, requests=1 + load_test(terminal))
        assert json.loads(terminal.run(ask))["usage"]["completion_tokens"] == 5

        deployment.process.send_signal(signal.SIGINT)
        assert deployment.process.wait(120) == 0
