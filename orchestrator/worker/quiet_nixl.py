"""Stops an idle NIXL agent from spinning a core, which the CPU engine needs for the model.

nixl sets its progress thread's delay to zero and has no setting for it. vLLM imports this module, as a worker
extension, just before it makes the agent.
"""

from typing import Any

from nixl import _api

_PROGRESS_DELAY_US = 10_000
_make_agent = _api.nixlBind.nixlAgent


def _make_quiet_agent(name: str, config: Any) -> Any:
    config.pthrDelay = _PROGRESS_DELAY_US
    return _make_agent(name, config)


_api.nixlBind.nixlAgent = _make_quiet_agent


class QuietNixl:
    """Adds nothing to vLLM's worker: the import does the work."""
