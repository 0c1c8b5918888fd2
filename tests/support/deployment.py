"""`trimtab up`, run as a user runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil

from orchestrator.backends.certificates import CONTROLLER, client_context, identity_in
from orchestrator.backends.local.host import claim_free_port
from orchestrator.control.api.client import ControlClient
from orchestrator.pools import Role
from orchestrator.sizing.memory import worker_memory
from orchestrator.spec.load import check_document, read_document
from orchestrator.worker.cache_server import API_KEY
from tests.support import gpus
from tests.support.client import CLIENT_CERTIFICATES, ask
from tests.support.waiting import wait_for

TRIMTAB = [sys.executable, "-m", "orchestrator.cli"]
_MARK = "TRIMTAB_TEST_RUN"
_FOR_WEIGHTS_AND_OTHERS = 5 * 2**29


def marked_processes(mark):
    """Every live process that descends from the run with this mark, orphans included."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def trimtab(*arguments, env=None, timeout_s=300, cwd=None):
    """Run a command to its end, and see that it leaves nothing running."""
    mark = uuid.uuid4().hex
    environment = os.environ | {_MARK: mark, "COLUMNS": "200"} | (env or {})
    command = [*TRIMTAB, *map(str, arguments)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout_s, cwd=cwd)
    wait_for(lambda: not marked_processes(mark), 10)
    assert "Traceback" not in run.stderr, run.stderr
    return run


def wait_for_memory(spec):
    """`up` refuses pools that do not fit at its start, and tests in other lanes take gigabytes now and then."""
    if "kind: cpu" not in spec.read_text():
        return
    read = check_document(read_document(spec), None).spec
    first = sum(worker_memory(read.models[key.model], key.role) * pool.initial_size for key, pool in read.pools())
    with suppress(AssertionError):  # `up` then says what it lacks
        wait_for(lambda: psutil.virtual_memory().available > first + _FOR_WEIGHTS_AND_OTHERS, 600)


class Deployment:
    def __init__(self, spec, arguments, env, keeps_logs):
        self.mark, self.stack = uuid.uuid4().hex, ExitStack()
        logs = [f"--logs={spec.parent}/logs-{self.mark[:6]}"] if keeps_logs else []
        self._output = spec.parent / f"up-{self.mark[:6]}.txt"
        moved = gpus.in_use and gpus.move_to_gpus(spec)
        self._on_gpus = bool(moved)
        wait_for_memory(moved or spec)
        command = [*TRIMTAB, "up", str(moved or spec), "--port=0", *logs, *arguments]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                command, env=os.environ | env | {_MARK: self.mark}, stdout=output, stderr=output
            )

    def output(self):
        return self._output.read_text()

    def wait_for(self, condition, timeout_s=60):
        def while_running():
            assert self.process.poll() is None, self.output()
            return condition()

        return wait_for(while_running, timeout_s, self.output)

    @property
    def url(self):
        return self.wait_for(lambda: re.search(r"Serving \S+ at (\S+)/v1", self.output()), 900)[1]

    @cached_property
    def logs(self):
        return Path(self.wait_for(lambda: re.search(r"State and logs are in (.+)\n", self.output()), 900)[1])

    def processes(self):
        return json.loads((self.logs / "processes.json").read_text())["processes"]

    def workers(self, role, state="ready"):
        found = self.processes().items()
        return [name for name, it in found if (role in name or role == it.get("role")) and state in (None, it["state"])]

    def port_url(self, name, port="system"):
        return f"http://127.0.0.1:{self.processes()[name]['ports'][port]}"

    def _frontend(self):
        return psutil.Process(next(seen["pid"] for name, seen in self.processes().items() if name.endswith("frontend")))

    def frontend_url(self):
        """Its own, at which `ask` and `metric` show the controller's certificate."""
        flags = dict(word.split("=", 1) for word in self._frontend().cmdline() if "=" in word)
        url, folder = f"https://127.0.0.1:{flags['--http-port']}", Path(flags["--tls-cert-path"]).parent
        CLIENT_CERTIFICATES[url] = client_context(identity_in(folder, CONTROLLER))
        return url

    def second_frontend(self, first, stack, *arguments):
        """The URL of one with the workers of `first` and no TLS, whose answers tell of their way in `nvext`."""
        words = [word for word in first.cmdline() if not word.startswith(("--tls-", "--records"))]
        environment = {name: value for name, value in first.environ().items() if "NVEXT" not in name}
        command = [*words, *arguments, f"--http-port={(port := claim_free_port(stack))}"]
        stack.callback(stack.enter_context(subprocess.Popen(command, env=environment)).kill)
        return f"http://127.0.0.1:{port}"

    @cached_property
    def telling_url(self):
        url = self.second_frontend(self._frontend(), self.stack)

        def knows_both_pools():
            with suppress(httpx.HTTPError, AssertionError):
                return "prefill_worker_id" in ask(url, "hello", 1).nvext["worker_id"]

        return self.wait_for(knows_both_pools) and url

    def record_of(self, answer):
        request_id = answer.headers["x-request-id"]
        return self.wait_for(lambda: ControlClient(self.controller).call("GetRequests", id=request_id)["requests"])[0]

    def clear_ram_tier(self, name):
        """As only its worker may."""
        key = self.cache_server(name).environ()[API_KEY]
        url = f"{self.port_url(name, 'cache_http')}/cache/clear"
        httpx.post(url, headers={"Authorization": f"Bearer {key}"}).raise_for_status()

    def worker_id(self, name):
        return int(re.search(r'worker_id="(\w+)"', httpx.get(f"{self.port_url(name)}/metrics").text)[1], 16)

    def wait_until_answered(self, *arguments, **options):
        """The frontend learns of a new worker a moment after the supervisor does."""

        def attempt():
            with suppress(AssertionError):
                return ask(self.url, *arguments, **options)

        return self.wait_for(attempt)

    def signal(self, name, number):
        pid = self.wait_for(lambda: self.processes()[name]["pid"])
        os.killpg(pid, number)
        return pid

    def kill_and_await_restart(self, name, timeout_s=60):
        old = self.signal(name, signal.SIGKILL)
        self.wait_for(
            lambda: (now := self.processes()[name])["pid"] not in (old, None) and now["state"] == "ready", timeout_s
        )

    @property
    def controller(self):
        return self.url and re.search(r"The controller is at (\S+)", self.output())[1]

    @property
    def metrics(self):
        return self.url and re.search(r"Metrics are at (\S+)/metrics", self.output())[1]

    def usage(self, client):
        return ControlClient(self.controller).call("GetUsage", client=client)["total"]

    def pin(self, **sizes):
        if self._on_gpus:
            others = [name for role in set(Role) - sizes.keys() for name in self.workers(role, None)]
            gpus.skip_without(sum(sizes.values()) + len(others))
        ControlClient(self.controller).call("Pin", pools=sizes)

    def verify(self):
        """Each check's verdict, by its name."""
        run = trimtab("verify", "--json", "--controller", self.controller)
        checks = json.loads(run.stdout)["checks"]
        print(run.stdout)
        failed = [check for check in checks if check["verdict"] == "fail"]
        assert run.returncode == bool(failed) and all(check["remedy"] for check in failed)
        return {check["name"]: check["verdict"] for check in checks}

    def cache_server(self, name):
        children = psutil.Process(self.processes()[name]["pid"]).children()
        return next(child for child in children if "trimtab_worker.cache_main" in child.cmdline())


@contextmanager
def running(spec, *arguments, env=None, keeps_logs=True):
    """Its state and logs lie beside the spec, or else where `up` chooses."""
    deployment = Deployment(spec, arguments, env or {}, keeps_logs)
    try:
        assert deployment.url
        yield deployment
    finally:
        deployment.stack.close()
        deployment.process.kill()
        deployment.process.wait()
        wait_for(lambda: not marked_processes(deployment.mark), 30)
