"""What the control loop needs of a place where pools run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from orchestrator.backends.key_text import KeyText
from orchestrator.pools import Serving
from orchestrator.scaling.decision import Decision
from orchestrator.spec.model import Spec


@dataclass(frozen=True)
class ObservedState:
    spec: Spec
    fleet: Mapping[str, Serving]  # by model
    stored: str | None = None
    problems: Mapping[str, str] = field(default_factory=dict)  # by what they are about
    is_leader: bool = True
    may_shrink: bool = True
    gateways: Mapping[str, str] = field(default_factory=dict)  # the URLs of the ready ones, by name
    keys: KeyText | None = None
    stored_in: str = "them"  # where `stored` is kept, for messages


class Backend(Protocol):
    async def look(self) -> ObservedState:
        """Raises a `TrimtabError` when it cannot see."""

    async def resize(self, decision: Decision) -> None:
        """Start or drain workers towards the desired sizes. Returns without waiting for them."""

    async def store(self, state: str) -> None:
        """Keep the overrides, which `look` gives back."""

    async def remember(self, name: str, text: str) -> None:
        """Keep this for the next controller."""

    async def recall(self, name: str) -> str | None: ...

    async def locate(self, name: str) -> str:
        """Where that is kept, for messages."""

    async def announce(self, text: str, *, is_warning: bool) -> None:
        """Tell the people who watch the deployment."""
