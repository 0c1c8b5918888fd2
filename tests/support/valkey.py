"""A real Valkey, as a user's own."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from cache.shared import valkey_arguments
from orchestrator.backends.local.host import claim_free_port
from tests.support.programs import conda_programs
from tests.support.waiting import wait_for

PASSWORD = "p@ss word"


def valkey_programs():
    return conda_programs("valkey-server")


def with_valkey_on_path():
    return {"PATH": os.pathsep.join([os.environ["PATH"], str(valkey_programs())])}


class Server:
    def __init__(self, port, size_bytes):
        self.port, self.url = port, f"valkey://:p%40ss%20word@127.0.0.1:{port}"
        self._flags = [
            "--bind",
            "127.0.0.1",
            "--port",
            str(port),
            "--requirepass",
            PASSWORD,
            *valkey_arguments(size_bytes),
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen([valkey_programs() / "valkey-server", *self._flags], stdout=subprocess.DEVNULL)
        wait_for(lambda: self.call("ping") == "PONG")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def call(self, *words):
        command = [valkey_programs() / "valkey-cli", "-p", str(self.port), *words]
        return subprocess.run(command, env={"REDISCLI_AUTH": PASSWORD}, capture_output=True, text=True).stdout.strip()


@contextmanager
def valkey(size_bytes=2**30):
    with ExitStack() as stack:
        server = Server(claim_free_port(stack), size_bytes)
        stack.callback(server.kill)
        yield server
