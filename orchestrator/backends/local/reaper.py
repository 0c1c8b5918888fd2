"""Makes sure that no process or shared memory outlives the supervisor, even after SIGKILL.

The reaper is a small process that reads process groups from a pipe. The kernel closes the pipe when the supervisor
ends, however it ends, and the reaper then destroys the groups that are left, and the deployment's scratch folder.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LEFT_BEHIND = re.compile(r"/dev/shm/(?:psm_|lmcache_)[\w.-]+$", re.MULTILINE)


def shared_memory_of(group: int) -> set[str]:
    files: set[str] = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended meanwhile
            if os.getpgid(int(process.name)) == group:
                files.update(_LEFT_BEHIND.findall((process / "maps").read_text(errors="replace")))
    return files


def destroy_group(group: int, known_shared_memory: set[str]) -> None:
    files = known_shared_memory | shared_memory_of(group)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    for file in files:
        Path(file).unlink(missing_ok=True)


class Reaper:
    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def enlist_this_process(self) -> None:
        """For a new child, between fork and exec, so that there is no moment at which it is unwatched."""
        os.write(self._pipe, b"+%d\n" % os.getpid())

    def forget(self, group: int) -> None:
        with suppress(BrokenPipeError):
            os.write(self._pipe, b"-%d\n" % group)


@contextmanager
def reaper(scratch: Path) -> Iterator[Reaper]:
    command = [sys.executable, "-P", "-m", __name__, str(scratch)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        assert process.stdin
        yield Reaper(process.stdin.fileno())


def _reap(scratch: str) -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        destroy_group(group, set())
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1])
