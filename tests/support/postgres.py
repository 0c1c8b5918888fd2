"""A real PostgreSQL server on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg

from orchestrator.backends.local.host import claim_free_port
from tests.support.programs import conda_programs
from tests.support.waiting import wait_for

# It refuses to run as root. Another user may read all, since its programs lie in root's folders.
_NOBODY = ["--reuid=65534", "--regid=65534", "--clear-groups"]
_READING = ["--securebits=+no_setuid_fixup", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


def postgres_programs():
    return conda_programs("postgresql=17")


class Server:
    def __init__(self, folder, host, port):
        self._folder, self._host, self._port, self._process = folder, host, port, None
        self._run("initdb", "--username=tester", "--auth=trust", "--no-sync", "--encoding=UTF8").wait()
        (folder / "data/pg_hba.conf").write_text("host all all all trust\n")

    def start(self):
        self._process = self._run("postgres", f"--port={self._port}", "-h", self._host, "-k", "")

        def answers():
            with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
                return True

        wait_for(answers, 60, (self._folder / "log").read_text)

    def crash(self):
        self._process.send_signal(signal.SIGQUIT)  # ends all of its processes, with no checkpoint
        self._process.wait()

    def url(self, database="postgres"):
        return f"postgresql://tester:hunter2@{self._host}:{self._port}/{database}"

    def new_database(self):
        """Its URL."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := f'test_{uuid.uuid4().hex}')}")
        return self.url(name)

    def _run(self, program, *arguments):
        user = [*_NOBODY, *_READING] if os.geteuid() == 0 else []
        command = ["setpriv", *user, "--pdeathsig=QUIT", postgres_programs() / program, "-D", "data", *arguments]
        with (self._folder / "log").open("a") as log:
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)


@contextmanager
def postgres(host="127.0.0.1"):
    with ExitStack() as stack:
        (folder := Path(tempfile.mkdtemp(prefix="postgres-"))).chmod(0o777)
        stack.callback(shutil.rmtree, folder)
        server = Server(folder, host, claim_free_port(stack))
        server.start()
        stack.callback(server.crash)
        yield server
