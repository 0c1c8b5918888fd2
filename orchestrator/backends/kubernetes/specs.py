"""The spec in force: the chart's, unless that one cannot work."""

import logging

from orchestrator.backends.kubernetes.api import Api, ApiError
from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.kubernetes.objects import Blueprint, blueprint_of
from orchestrator.errors import InputError
from orchestrator.spec.document import parse_document


class Specs:
    def __init__(self, api: Api, release: Release) -> None:
        self.blueprint: Blueprint | None = None
        self.accepted: str | None = None  # its text
        self.problem: str | None = None
        self._api, self._release = api, release
        self._judged: str | None = None

    def consider(self, offered: str, last_accepted: str | None) -> None:
        """`last_accepted` is what an earlier controller ran, for one that starts while the chart's spec is bad."""
        if offered != self._judged:
            self.problem = self._adopt(offered)
            if self.problem and not self.blueprint and last_accepted:
                self._adopt(last_accepted)
            self._judged = offered

    def _adopt(self, text: str) -> str | None:
        try:
            blueprint = blueprint_of(parse_document(text.encode(), "values"), self._release)
            for body in blueprint.objects():
                self._api.apply(body, dry_run=True)
        except (InputError, ApiError) as error:
            if isinstance(error, ApiError) and not _is_refusal(error):
                raise
            return f"The spec is refused, and the pools stay as they are: {error}"
        self.blueprint, self.accepted = blueprint, text
        for remark in blueprint.remarks:
            logging.warning(remark)
        return None


def _is_refusal(error: ApiError) -> bool:
    # A field that does not exist gets 500, like a failure of the server itself.
    return error.status in (400, 422) or (error.status == 500 and "typed patch object" in str(error))
