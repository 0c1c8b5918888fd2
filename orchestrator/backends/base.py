"""What the control loop needs of a place where pools run."""

from collections.abc import Mapping
from typing import Protocol

from orchestrator.pools import Serving
from orchestrator.scaling.decision import Decision


class Backend(Protocol):
    async def fleet(self) -> Mapping[str, Serving]:
        """What runs now, by model."""

    async def resize(self, decision: Decision) -> None:
        """Start or drain workers towards the desired sizes. Returns without waiting for them."""
