"""This machine's ports, GPUs and memory, shared out so that no two workers or deployments collide."""

import itertools
import os
import random
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from orchestrator.errors import TrimtabError

LOOPBACK = "127.0.0.1"
# Below the kernel's ephemeral ports, or an outgoing connection could take one while its worker is still loading.
_PORTS = range(20_000, 32_000)
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_IDLE_MIB = 1024  # a desktop takes less of a GPU, and a model more


@dataclass(frozen=True)
class Needs:
    memory_bytes: int
    gpus: int


def _claim(resource: str, claims: ExitStack) -> bool:
    """Take a machine-wide name. The kernel frees an abstract socket's name however its owner ends."""
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0trimtab-{resource}")
    except OSError:
        holder.close()
        return False
    claims.enter_context(holder)
    return True


def _try_bind(host: str, port: int) -> None:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, port))


def claim_port(host: str, port: int, claims: ExitStack, flags: str = "--port or --host") -> int:
    try:
        _try_bind(host, port)
    except OSError as error:
        raise TrimtabError(f"Cannot listen on {host}:{port}: {error.strerror}. Change {flags}.") from None
    if not _claim(f"port-{port}", claims):
        raise TrimtabError(f"Cannot listen on {host}:{port}: another trimtab is starting there. Change {flags}.")
    return port


def claim_free_port(claims: ExitStack) -> int:
    for port in random.sample(_PORTS, 1000):
        with suppress(TrimtabError):
            return claim_port("0.0.0.0", port, claims)
    raise TrimtabError(f"No port is free between {_PORTS.start} and {_PORTS.stop}")


def _ask_driver(*fields: str) -> list[list[str]]:
    """A row for each GPU."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True)
    return [line.split(", ") for line in listing.stdout.splitlines() if line] if listing.returncode == 0 else []


def find_gpus() -> list[str]:
    """The UUIDs of the GPUs that this process may use."""
    gpus = [row[0] for row in _ask_driver("uuid")]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    names = [name for name in map(str.strip, visible.split(",")) if name]
    return [gpu for index, gpu in enumerate(gpus) if any(name == str(index) or gpu.startswith(name) for name in names)]


def claim_idle_gpus(claims: ExitStack, most: int | None = None) -> list[str]:
    """Those that no worker has claimed and no other program fills. Empty on a machine without GPUs."""
    gpus, used_mib = find_gpus(), {row[0]: row[-1] for row in _ask_driver("uuid", "memory.used")}
    idle = (gpu for gpu in gpus if not (used_mib[gpu].isdigit() and int(used_mib[gpu]) > _IDLE_MIB))
    claimed = list(itertools.islice((gpu for gpu in idle if _claim(gpu, claims)), most))
    if gpus and not claimed:
        raise TrimtabError("Every GPU is in use. Stop what runs there, or set CUDA_VISIBLE_DEVICES= to use the CPU.")
    return claimed


def available_memory() -> int:
    return _within_the_cgroup(psutil.virtual_memory().available)


def _within_the_cgroup(memory_bytes: int) -> int:
    with suppress(OSError, ValueError):  # there is no limit
        return min(memory_bytes, int(_CGROUP_LIMIT.read_text()))
    return memory_bytes


def _held_by_children() -> int:
    held = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has just ended
            memory = child.memory_info()
            held += memory.rss - memory.shared
    return held


class Host:
    def __init__(self, gpus: list[str], memory_bytes: int) -> None:
        self.gpus = gpus
        self.memory_bytes = self.unclaimed_memory = memory_bytes

    def claim(self, needs: Needs, claims: ExitStack) -> list[str] | None:
        """Devices for one worker, held until `claims` closes. None if there is no room for it now."""
        if needs.memory_bytes > self.unclaimed_memory:
            self._take_up_freed_memory()
        # The first figure covers our workers that have yet to fill their memory; the second, other programs.
        if needs.memory_bytes > min(self.unclaimed_memory, available_memory()):
            return None
        with ExitStack() as attempt:
            devices: list[str] = []
            for gpu in self.gpus:
                if len(devices) < needs.gpus and _claim(gpu, attempt):
                    devices.append(gpu)
            if len(devices) < needs.gpus:
                return None
            claims.push(attempt.pop_all())
        self.unclaimed_memory -= needs.memory_bytes
        claims.callback(self._release, needs.memory_bytes)
        return devices

    def _take_up_freed_memory(self) -> None:
        """Other programs may have given some back since the start."""
        freed = max(_within_the_cgroup(available_memory() + _held_by_children()) - self.memory_bytes, 0)
        self.memory_bytes += freed
        self.unclaimed_memory += freed

    def _release(self, memory_bytes: int) -> None:
        self.unclaimed_memory += memory_bytes
