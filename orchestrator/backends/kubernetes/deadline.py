"""How long a new revision has failed to serve. It is noted on its frontends' Deployment, for the next controller."""

from dataclasses import dataclass, replace

import msgspec

from orchestrator.backends.kubernetes.names import FRONTEND
from orchestrator.backends.kubernetes.revisions import Group, Revision

ATTEMPT = "trimtab.dev/attempt"


@dataclass(frozen=True)
class Attempt:
    spec: str  # its digest: any change, such as a larger budget, earns another try
    since_s: float
    given_up_for: str | None = None


def attempt_of(revision: Revision) -> Attempt | None:
    try:
        return msgspec.json.decode(revision.get(FRONTEND, Group()).annotation(ATTEMPT), type=Attempt)
    except msgspec.DecodeError:
        return None


def next_attempt(last: Attempt | None, spec: str, now_s: float, timeout_s: float, cause: str) -> Attempt:
    if not last or last.spec != spec:
        return Attempt(spec, now_s)
    return replace(last, given_up_for=cause) if not last.given_up_for and now_s - last.since_s > timeout_s else last


def as_annotations(attempt: Attempt | None) -> dict[str, str]:
    return {ATTEMPT: msgspec.json.encode(attempt).decode()} if attempt else {}
