"""API keys, from a YAML file or a Secret. Nothing is guessed at, and no message quotes what may be a secret.

Each entry is read alone. One that is wrong gives its client no key, since whoever wrote it may have meant to end one.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import yaml

from orchestrator.backends.key_text import KeyText
from orchestrator.spec.gateway import CLIENT_NAME

_MAX_KEYS, _MAX_KEY_LENGTH, _MAX_FAULTS_SHOWN = 10_000, 1000, 10
_BARE_KEY = re.compile(r"sk-[!-~]{16,}")
_LISTED_KEY = re.compile(r"[!-~]{8,}")
_PLACEHOLDER = re.compile(r".*(\$[{(]|\{\{).*|\$[A-Z_][A-Z0-9_]*|(sk-)?(<.*>|%\w+%|\[.*\]|\{.*\})|ENC\[.*|.*[xX*.]{8,}")
_WORD = re.compile(r"[A-Za-z_.-]{1,15}|.{1,7}")  # too short or too plain to be a secret
_DATE_OR_ADDRESS = re.compile(
    r"\d{1,4}([-./])\d\d?\1\d{1,4}(T.*)?|\w+://.*|[\w.+-]+@[\w-]+(\.[\w-]+)+|\d+(\.\d+){3}([:/]\d+)?"
)
_WHOLE_ENTRY = re.compile(r"\s*[^\s{\[-]\S*:\s+[^\s{\[#].*")
_FORMS = "write `client: sk-…` with 16 or more characters after `sk-`, or `client: {keys: [KEY, …]}`"


@dataclass(frozen=True)
class Keyring:
    keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)  # by client
    faults: tuple[str, ...] = ()

    @property
    def problem(self) -> str | None:
        more = [f"and {len(self.faults) - _MAX_FAULTS_SHOWN:,} more"] * (len(self.faults) > _MAX_FAULTS_SHOWN)
        listed = "; ".join([*self.faults[:_MAX_FAULTS_SHOWN], *more])
        return f"These entries give no API key, and the others are in force: {listed}" if self.faults else None


@dataclass
class _Entry:
    place: str
    client: str = ""
    keys: tuple[str, ...] = ()
    fault: str | None = None


def read_keys(text: KeyText, earlier: Keyring | None = None, known_clients: Collection[str] = ()) -> Keyring:
    """A key that two clients have stays with the one that had it `earlier`, or else with the first."""
    had = earlier.keys if earlier else {}
    entries = list(
        _file_entries(text.origin, text.content)
        if isinstance(text.content, str)
        else _secret_entries(text.origin, text.content)
    )
    secrets = {key for entry in entries for key in entry.keys} | {key for keys in had.values() for key in keys}
    mentions = Counter(entry.client for entry in entries)
    keys: dict[str, tuple[str, ...]] = {}
    taken: set[str] = set()
    for entry in sorted(entries, key=lambda entry: not set(entry.keys) & set(had.get(entry.client, ()))):
        entry.fault = entry.fault or _fault_among_others(entry, mentions[entry.client], secrets, taken)
        if entry.keys and not entry.fault:
            keys[entry.client] = entry.keys
            taken.update(entry.keys)

    def named(entry: _Entry) -> str:
        is_a_name = entry.client in had or entry.client in known_clients or _WORD.fullmatch(entry.client)
        has_its_key = any(map(_BARE_KEY.fullmatch, entry.keys))
        may_show = (is_a_name or has_its_key) and _is_client_name(entry.client) and entry.client not in secrets
        return f"{entry.place} ({entry.client})" if may_show else entry.place

    return Keyring(keys, tuple(f"{named(entry)}: {entry.fault}" for entry in entries if entry.fault))


def _is_client_name(name: str) -> bool:
    return bool(re.fullmatch(CLIENT_NAME, name)) and not _BARE_KEY.fullmatch(name)


def _fault_among_others(entry: _Entry, mentions: int, secrets: set[str], taken: set[str]) -> str | None:
    if not _is_client_name(entry.client) or entry.client in secrets:
        return "the client's name comes first, is no key, and has up to 64 letters, digits or any of _.@-"
    if mentions > 1:
        return "this client is there twice; give it one entry with all of its keys"
    if any(len(key) > _MAX_KEY_LENGTH or not _LISTED_KEY.fullmatch(key) for key in entry.keys):
        return f"a key has 8 to {_MAX_KEY_LENGTH:,} ASCII characters, and no space"
    if any(map(_PLACEHOLDER.fullmatch, entry.keys)):
        return "this is a placeholder, and nothing is filled in"
    if taken.intersection(entry.keys):
        return "another client has this key"
    if len(taken) + len(entry.keys) > _MAX_KEYS:
        return f"there may be at most {_MAX_KEYS:,} keys"
    return None


def _secret_entries(origin: str, entries: Mapping[str, str]) -> Iterator[_Entry]:
    for number, (client, text) in enumerate(sorted(entries.items()), 1):
        lines = (line.strip() for line in text.removeprefix("\ufeff").splitlines())
        keys = tuple(dict.fromkeys(line for line in lines if line and not line.startswith("#")))
        if any(_WORD.fullmatch(key) or _DATE_OR_ADDRESS.fullmatch(key) for key in keys):
            fault = "write one key a line; a short word, a date or an address is none"
            yield _Entry(f"{origin}, entry {number}", client, fault=fault)
        else:
            yield _Entry(f"{origin}, entry {number}", client, keys)


def _file_entries(origin: str, text: str) -> Iterator[_Entry]:
    for first_line, part in _parts(text.replace("\N{NO-BREAK SPACE}", " ")):  # as pasted from a page
        if not (node := _mapping_in(part)):
            name, has_colon, _ = part.strip().partition(":")
            yield _Entry(f"{origin}:{first_line}", name * bool(has_colon), fault=f"this is no YAML entry; {_FORMS}")
            continue
        for name, value in node.value:
            keys, place = _keys_in(value), f"{origin}:{first_line + name.start_mark.line}"
            client = name.value if isinstance(name, yaml.ScalarNode) else ""
            yield _Entry(place, client, keys or (), _FORMS if keys is None else None)


def _mapping_in(text: str) -> yaml.MappingNode | None:
    try:
        node = yaml.compose(text, yaml.BaseLoader)  # which takes every value for text
    except (yaml.YAMLError, RecursionError):  # whose messages quote the line
        return None
    return node if isinstance(node, yaml.MappingNode) else None


def _parts(text: str) -> Iterator[tuple[int, str]]:
    """The text of each entry with its line's number, so that a slip in one cannot keep YAML from reading the next."""
    if text.lstrip().startswith("{"):  # as in JSON
        if _mapping_in(text):
            yield 1, text
            return
        text = re.sub(r",[ \t]*$", "", text.replace("{", "", 1).rstrip().removesuffix("}"), flags=re.MULTILINE)
    first_line, indentation, is_whole = 0, 0, True
    lines: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        words = line.strip()
        if not words or words.startswith("#") or line.rstrip() in ("---", "..."):
            lines += [""] * bool(lines)
            continue
        depth = len(line) - len(line.lstrip())
        if lines and not is_whole and (depth > indentation or words[0] in "]}"):
            lines.append(line)
            continue
        if lines:
            yield first_line, "\n".join(lines)
        first_line, lines, indentation, is_whole = number, [line], depth, bool(_WHOLE_ENTRY.fullmatch(line))
    if lines:
        yield first_line, "\n".join(lines)


def _keys_in(value: yaml.Node) -> tuple[str, ...] | None:
    """None if it has neither form. A blank revokes."""
    if isinstance(value, yaml.ScalarNode):
        if value.value in ("", "~", "null"):
            return ()
        return (value.value,) if _BARE_KEY.fullmatch(value.value) else None
    if isinstance(value, yaml.MappingNode) and [name.value for name, _ in value.value] == ["keys"]:
        listed = value.value[0][1]
        if isinstance(listed, yaml.SequenceNode) and all(isinstance(key, yaml.ScalarNode) for key in listed.value):
            return tuple(dict.fromkeys(key.value for key in listed.value))
    return None
