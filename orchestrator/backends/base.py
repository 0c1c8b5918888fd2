"""What the control loop needs of a place where pools run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from orchestrator.backends.key_text import KeyText
from orchestrator.pools import Serving
from orchestrator.scaling.decision import Decision
from orchestrator.spec.model import Spec

OVERRIDES = "pins and rollouts"  # the document that every controller reads on every tick


@dataclass(frozen=True)
class ObservedState:
    spec: Spec
    fleet: Mapping[str, Serving]  # by model
    problems: Mapping[str, str] = field(default_factory=dict)  # by what they are about
    is_leader: bool = True
    may_shrink: bool = True
    gateways: Mapping[str, str] = field(default_factory=dict)  # the URLs of the ready ones, by name
    keys: KeyText | None = None


class StateStore(Protocol):
    """Small named documents that one controller leaves for the next. Usage is in the database instead."""

    async def read(self, name: str) -> str | None:
        """None if there is none. This and `write` raise a `TrimtabError` that names the place."""

    async def write(self, name: str, text: str) -> None: ...

    def locate(self, name: str) -> str:
        """Where it is kept, for messages."""


class Backend(Protocol):
    async def look(self) -> ObservedState:
        """Raises a `TrimtabError` when it cannot see."""

    async def resize(self, decision: Decision) -> None:
        """Start or drain workers towards the desired sizes. Returns without waiting for them."""

    async def announce(self, text: str, *, is_warning: bool) -> None:
        """Tell the people who watch the deployment."""
