"""Makes the pods of a worker that spans nodes act as one: they start together, drain together and die together.

The controller tells each member its rank and its leader in a file. Each follower then keeps a connection to the leader.
When one breaks, the members on both ends exit and are started again, since vLLM would wait for its lost peer for ever.
"""

import asyncio
import json
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

# In a pod, nothing else has these. They lie above the ports of any number of ranks.
_MEMBERS_PORT, _TORCH_PORT, _RANKS_PORT = 29_400, 29_500, 29_600
_POLL_S, _SILENCE_S = 0.5, 15
_START, _LEAVE, _DRAINED, _STOP = b"s", b"l", b"d", b"x"


class Place(NamedTuple):
    rank: int
    leader: str  # its address
    members: str  # a digest of them, which changes when a pod is replaced


class Group:
    def __init__(self, file: str, nodes: int, ranks: int) -> None:
        """`ranks` are the worker's data-parallel ones."""
        self._file, self._nodes, self._ranks = Path(file), nodes, ranks
        self._peers: list[socket.socket] = []  # the leader's followers, or a follower's leader
        self._leaving, self._stopped = threading.Event(), threading.Event()
        self._undrained, self._lock = nodes, threading.Lock()
        self.place = Place(0, "", "")

    @property
    def takes_requests(self) -> bool:
        """Each node serves its own ranks. A single rank is served by the leader, and the others only compute."""
        return self._ranks > 1 or self.place.rank == 0

    def assemble(self, address: str) -> None:
        """Returns once every member is here."""
        while not self._peers:
            with suppress(OSError, ValueError, TypeError):  # it has no place yet, or the others are not there
                self.place = self._read_place()
                self._peers = self._follow() if self.place.rank else self._lead(address)
            time.sleep(0 if self._peers else _POLL_S)
        logging.warning("This is member %d of a worker on %d nodes", self.place.rank, self._nodes)
        for peer in self._peers:
            _notice_a_dead_node(peer)
            threading.Thread(target=self._listen_to, args=(peer,), daemon=True).start()

    def vllm_arguments(self) -> list[str]:
        rank, leader, _ = self.place
        if self._ranks == 1:
            ours = [f"--nnodes={self._nodes}", f"--node-rank={rank}", f"--master-addr={leader}"]
            return [
                *ours,
                f"--master-port={_TORCH_PORT}",
                "--distributed-executor-backend=mp",
                *["--headless"] * bool(rank),
            ]
        local = self._ranks // self._nodes
        settings = {"size-local": local, "start-rank": rank * local, "address": leader, "rpc-port": _RANKS_PORT}
        return ["--data-parallel-hybrid-lb", *(f"--data-parallel-{name}={value}" for name, value in settings.items())]

    async def drain(self, own_requests_ended: Callable[[], Awaitable[None]]) -> None:
        """For a member that takes requests. It stays for the others' too, since every step needs every member."""
        self._leave()
        await own_requests_ended()
        self._count_drained()
        await asyncio.to_thread(self._stopped.wait)

    def serve_the_leader(self, compute: Callable[[], None] | None) -> NoReturn:
        """For a member that takes no requests. Its own SIGTERM only asks the leader to drain."""
        install = signal.signal
        install(signal.SIGTERM, lambda *_: self._leave())
        # vLLM would end at once on SIGTERM, and the leader's requests with it.
        signal.signal = lambda number, handler: None if number == signal.SIGTERM else install(number, handler)  # type: ignore[assignment]
        self._count_drained()
        if compute:
            compute()
        else:
            self._stopped.wait()
        os._exit(0 if self._stopped.is_set() else 1)

    def _read_place(self) -> Place:
        return Place(**json.loads(self._file.read_bytes()))

    def _lead(self, address: str) -> list[socket.socket]:
        followers: list[socket.socket] = []
        with socket.create_server((address, _MEMBERS_PORT)) as server:
            server.settimeout(_POLL_S)
            while len(followers) < self._nodes - 1:
                if self._read_place() != self.place:
                    return []
                with suppress(OSError):
                    follower, _ = server.accept()
                    follower.settimeout(_SILENCE_S)
                    followers += [follower] if follower.recv(256) == self.place.members.encode() else []
        for follower in followers:
            follower.sendall(_START)
        return followers

    def _follow(self) -> list[socket.socket]:
        leader = socket.create_connection((self.place.leader, _MEMBERS_PORT), _SILENCE_S)
        leader.sendall(self.place.members.encode())
        leader.settimeout(_POLL_S)
        while self._read_place() == self.place:
            with suppress(TimeoutError):
                return [leader] if leader.recv(1) == _START else []
        return []

    def _listen_to(self, peer: socket.socket) -> None:
        with suppress(OSError):
            while word := peer.recv(1):
                if word == _LEAVE and not self._leaving.is_set():
                    os.kill(os.getpid(), signal.SIGTERM)
                elif word == _DRAINED:
                    self._count_drained()
                elif word == _STOP:
                    self._stopped.set()
        if self._stopped.is_set() and self.takes_requests:
            return  # it is on its own way out
        if not self._stopped.is_set():
            print("error: another member of this worker is gone, so all of them start again", flush=True)
        os._exit(0 if self._stopped.is_set() else 1)

    def _leave(self) -> None:
        self._leaving.set()
        self._tell(_LEAVE)

    def _count_drained(self) -> None:
        if self.place.rank:
            self._tell(_DRAINED)
            return
        with self._lock:
            self._undrained -= 1
            if not self._undrained:
                self._stopped.set()
                self._tell(_STOP)

    def _tell(self, word: bytes) -> None:
        for peer in self._peers:
            with suppress(OSError):  # its listener finds that out too
                peer.sendall(word)


def _notice_a_dead_node(peer: socket.socket) -> None:
    """A node that has lost its power or its network closes no connection."""
    peer.settimeout(None)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, 3),
        (socket.TCP_KEEPINTVL, 3),
        (socket.TCP_USER_TIMEOUT, 1000 * _SILENCE_S),
    ):
        peer.setsockopt(socket.IPPROTO_TCP, option, value)


def interface_with(address: str) -> str:
    """Gloo would otherwise go by the host's name, which may stand for the loopback address."""
    import psutil  # which is not in the mock engine's environment

    return next(name for name, found in psutil.net_if_addrs().items() if any(one.address == address for one in found))
