"""The release's Secrets: certificates, the API keys with a copy of the last ones, and passwords."""

import base64
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping
from urllib.parse import quote

from orchestrator.backends import certificates
from orchestrator.backends.key_text import KeyText
from orchestrator.backends.kubernetes.api import FORBIDDEN, Api, ApiError
from orchestrator.backends.kubernetes.names import CERTIFICATES, DATABASE, Release, digest
from orchestrator.spec.kubernetes import Native

_LAST_KEYS = "last-keys"
Entries = dict[str, str]


class Secrets:
    def __init__(self, api: Api, release: Release, blank: Callable[[str], Native]) -> None:
        self.certificates = certificates.issue(release.own("controller"))  # until the stored ones are read
        self.keys: KeyText | None = None
        self.database_url: str | None = None
        self.why_no_database = "its Secret has not been read yet"
        self._passwords = defaultdict[str, str](lambda: secrets.token_hex(20))  # until the stored ones are read
        self.problems: dict[str, str | None] = {}
        self._api, self._release, self._blank = api, release, blank
        self._are_stored = False
        self._copy: Entries | None = None  # of the keys, if we know what is stored

    @property
    def mark(self) -> str:
        """Tells one set of stored certificates from another."""
        return digest(dict(self.certificates), 10) if self._are_stored else ""

    def follow_certificates(self, marks_in_use: set[str], *, leads: bool) -> None:
        """Deleting the Secret renews them. The old ones are trusted until every gateway has the new."""
        found = self._get_own(CERTIFICATES)
        stored = _entries(found)
        try:
            needs_new = certificates.are_due(stored)
            self.certificates, self._are_stored = stored, True
        except (KeyError, ValueError):
            needs_new = self._are_stored
        wanted = self.certificates
        if needs_new:
            wanted = certificates.overlapping(wanted, certificates.issue(self._release.own("controller")))
        elif marks_in_use == {self.mark}:
            wanted = certificates.without_overlap(wanted)
        self.problems["certificates"] = None
        if leads and wanted != stored and self._write(CERTIFICATES, found, wanted):
            self.certificates, self._are_stored = wanted, True

    def follow_keys(self, name: str | None, *, leads: bool) -> None:
        self.problems["keys"], cause = None, "it does not exist"
        try:
            found = name and self._api.get("Secret", name)
        except ApiError as error:
            if error.status != FORBIDDEN and not self.keys:  # a running gateway knows better than we do
                raise
            found, cause = None, str(error)
        if name and not found:
            self.problems["keys"] = f"The API keys stay as they were, since the Secret {name} cannot be read: {cause}"
            self.keys = self.keys or KeyText(f"Secret {name}", _entries(self._get_own(_LAST_KEYS)))
            return
        entries = _entries(found or None)
        self.keys = KeyText(f"Secret {name}", entries) if name else None
        if not leads:
            self._copy = None
        elif self._copy != entries:
            copy = self._get_own(_LAST_KEYS)
            self._copy = entries if _entries(copy) == entries or self._write(_LAST_KEYS, copy, entries) else None

    def follow_database(self, name: str | None, *, leads: bool) -> None:
        """The last address holds while the API server is away. Without `name`, it is the chart's own database."""
        try:
            self.database_url = self._users_database(name) if name else self._own_database(leads=leads)
        except ApiError as error:
            self.why_no_database = f"its Secret cannot be read: {error}"

    def _users_database(self, name: str) -> str | None:
        found = self._api.get("Secret", name)
        lack = "has no entry `url`" if found else "does not exist"
        self.why_no_database = f"the Secret {name} of kubernetes.databaseSecret {lack}"
        return _entries(found).get("url")

    def _own_database(self, *, leads: bool) -> str | None:
        """Its pod waits for the password, and takes it on at each start. So the claim can outlive the Secret."""
        if not (password := self.follow_password(DATABASE, leads=leads)):
            self.why_no_database = f"the Secret {self._release.own(DATABASE)} has not been made"
            return None
        return f"postgresql://trimtab:{quote(password, safe='')}@{self._release.own(DATABASE)}:5432/postgres"

    def follow_password(self, suffix: str, *, leads: bool) -> str | None:
        """None until it is stored. A Secret that is deleted comes back with the same one."""
        found, self.problems[suffix] = self._get_own(suffix), None
        if stored := _entries(found).get("password"):
            self._passwords[suffix] = stored
        elif not (leads and self._write(suffix, found, {"password": self._passwords[suffix]})):
            return None
        return self._passwords[suffix]

    def _get_own(self, suffix: str) -> Native | None:
        found = self._api.get("Secret", name := self._release.own(suffix))
        if found and not self._release.has_made(found["metadata"]):
            raise ApiError(f"the Secret {name} is someone else's, and is left alone. Remove it, or rename the release")
        return found

    def _write(self, suffix: str, found: Native | None, entries: Mapping[str, str]) -> bool:
        data = {name: base64.b64encode(text.encode()).decode() for name, text in entries.items()}
        try:
            body = self._blank(suffix)
            if found:
                metadata = body["metadata"] | {"resourceVersion": found["metadata"]["resourceVersion"]}
                changes = {"metadata": metadata, "data": {**dict.fromkeys(_entries(found)), **data}}
                self._api.patch("Secret", metadata["name"], changes)
            else:
                self._api.create(body | {"data": data})
        except ApiError as error:
            about = "keys" if suffix == _LAST_KEYS else suffix
            self.problems[about] = f"The Secret {self._release.own(suffix)} cannot be written: {error}"
            return False
        return True


def _entries(secret: Native | None) -> Entries:
    data = (secret or {}).get("data") or {}
    return {name: base64.b64decode(value).decode(errors="replace") for name, value in data.items()}
