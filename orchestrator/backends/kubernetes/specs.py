"""The spec in force: the chart's, unless that one cannot work."""

import logging

from orchestrator.backends.kubernetes.api import INVALID, TOO_MANY, Api, ApiError
from orchestrator.backends.kubernetes.names import Release, digest, with_metadata
from orchestrator.backends.kubernetes.objects import DesiredState, desired_state
from orchestrator.errors import InputError
from orchestrator.spec.document import parse_document
from orchestrator.spec.kubernetes import Native

_NO_VERDICT = (0, TOO_MANY, 503, 504)


class Specs:
    def __init__(self, api: Api, release: Release) -> None:
        self.desired: DesiredState | None = None
        self.accepted = ""  # its text
        self.problem: str | None = None
        self._api, self._release = api, release
        self._judged: str | None = None

    def consider(self, offered: str | None, last_accepted: str | None) -> None:
        """`last_accepted` is what an earlier controller ran, for one that starts while the chart's spec is bad."""
        if offered is not None and offered == self._judged:
            return
        self._judged = None
        try:
            missing = f"The ConfigMap {self._release.own('spec')} is gone or has no spec, so the pools stay as they are"
            self.problem = missing if offered is None else self._adopt(offered)
            if not self.desired and last_accepted:
                self._adopt(last_accepted)
            self._judged = offered
        except ApiError as error:
            self.problem = f"The newest spec waits for the API server to check it: {error}"

    def _adopt(self, text: str) -> str | None:
        try:
            desired = desired_state(parse_document(text.encode(), "values"), self._release)
            for body in desired.objects():
                self._validate(body)
        except InputError as error:
            return f"The spec is refused, and the pools stay as they are: {error}"
        self.desired, self.accepted = desired, text
        for remark in desired.remarks:
            logging.warning(remark)
        return None

    def _validate(self, body: Native) -> None:
        """Under another name, so that what already has this one plays no part. A quota is no fault of the spec."""
        name = body["metadata"]["name"]
        alias = f"dry-run-{digest(name, 16)}"
        try:
            self._api.apply(with_metadata(body, name=alias), dry_run=True)
        except ApiError as error:
            # A field that does not exist gets 500, like a failure of the server itself.
            if error.status in (400, INVALID) or (error.status == 500 and "typed patch object" in str(error)):
                raise InputError(str(error).replace(alias, name)) from None
            if error.status in _NO_VERDICT:
                raise
