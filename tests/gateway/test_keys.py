import os

import pytest

from orchestrator.backends.key_text import KeyFile, KeyText, read_key_file
from orchestrator.errors import InputError
from orchestrator.gateway.keys import read_keys

ONE, TWO, THREE = (f"sk-secret-{number}-0123456789" for number in (1, 2, 3))


def read(content, earlier=None):
    return read_keys(KeyText("keys", content), earlier)


@pytest.mark.parametrize(
    "text",
    [
        f"al: {ONE}\n",
        f"al:\xa0{ONE}\xa0",
        f'\ufeff# ours\r\n---\r\n\r\n"al": "{ONE}"  # a note\r\n',
        f"  al: {ONE}\n  bo:\n  cy: ''\n  di: null # left\n  ed: {{keys: []}}",
        f"al:\n  keys:\n    # the new one\n\n    - {ONE}\n",
        f"al: {{\n  keys: [{ONE}]\n}}",
        f'{{\n"al": "{ONE}",\n"bo": null\n}}',
    ],
)
def test_keys_read_the_same_however_the_yaml_is_written(tmp_path, text):
    (tmp_path / "keys").write_bytes(text.encode())
    keyring = read_keys(read_key_file(tmp_path / "keys"))
    assert (keyring.keys, keyring.faults) == ({"al": (ONE,)}, ())


def test_a_list_takes_keys_of_any_form_as_they_are_written():
    keys = (ONE, "any-key-from-before", "0012345678", "1e1000000", "pa$$word#1")
    assert read(f"al: {{keys: [{', '.join(keys)}]}}").keys == {"al": keys}


@pytest.mark.parametrize(
    "line",
    [
        *("Owner: platform-team", "bo: suspended", "bo: 2026-12-01", "bo: https://example.com/a", "bo: a@example.com"),
        *(f"{TWO}: web-frontend", f"{TWO},web-frontend", f"{TWO}: {THREE}", f"{TWO}: {{keys: [web-frontend]}}", TWO),
        *(f"bo,{TWO},revoked", f"bo={TWO}", f"bo:{TWO}", f"bo: {TWO} revoked", f"bo: '{TWO}", f"bo: [{TWO}]", " bo: x"),
        *(f"bo: {{keys: [{TWO}], status: revoked}}", f"bo: {{keys: {TWO}}}", f"bo: {{keys: [{TWO}", f"b o: {TWO}"),
        *("bo: sk-short", "bo: {keys: [short]}", "bo: sk-xxxxxxxxxxxxxxxxxxxx", "bo: {keys: ['${BO_SECRET}']}"),
        *(f"bo: {ONE}", "old-secret-123456: web", f"bo: {TWO}é", "bo: " + "[" * 5000, "bo: *nowhere", f"- {TWO}"),
    ],
)
def test_a_bad_entry_gives_no_key_affects_no_other_and_is_named_without_its_secret(line):
    keyring = read(f"al: {ONE}\n{line}\ncy: {{keys: [the-last-key]}}\n")
    assert keyring.keys == {"al": (ONE,), "cy": ("the-last-key",)}
    assert "keys:2" in keyring.problem and "secret" not in keyring.problem.lower()


def test_a_slip_in_json_costs_its_own_entry_alone():
    keyring = read(f'{{\n  "al": "{ONE}",\n  "bo": "{TWO},\n  "cy": {{"keys": ["{THREE}"]}}\n}}')
    assert keyring.keys == {"al": (ONE,), "cy": (THREE,)} and len(keyring.faults) == 1


def test_a_bad_entry_ends_its_clients_key_and_names_the_client():
    earlier = read(f"al: {ONE}\nthe-search-team-2: {TWO}\ncy: {THREE}")
    later = read(f"al: {ONE}\nthe-search-team-2: suspended", earlier)
    assert later.keys == {"al": (ONE,)} and "keys:2 (the-search-team-2)" in later.problem


def test_a_client_that_is_there_twice_has_no_key_and_a_copied_key_stays_with_its_owner():
    assert read(f"al: {ONE}\nal: {TWO}\ncy: {THREE}").keys == {"cy": (THREE,)}
    assert read(f"new: {ONE}\nal: {ONE}", read(f"al: {ONE}")).keys == {"al": (ONE,)}


@pytest.mark.parametrize(
    "text",
    ["suspended", "platform-team", "2026-12-01", "https://example.com/1", "10.0.0.1", "${KEY}", f"{TWO}\nrevoked"],
)
def test_a_secret_has_a_key_a_line_and_a_note_is_none(text):
    keyring = read({"al": f"{ONE}\r\n\n# next\nalice-key-1\n", "bo": text, "cy": "\n", THREE: "web-frontend-1"})
    assert keyring.keys == {"al": (ONE, "alice-key-1")}
    assert len(keyring.faults) == 2 and "(bo)" in keyring.problem and "secret" not in keyring.problem


def test_a_file_that_is_gone_or_half_saved_changes_nothing(tmp_path):
    followed, path = KeyFile(), tmp_path / "keys"
    path.write_text(f"al: {ONE}")
    followed.follow(path)
    path.unlink()
    followed.follow(path)
    assert "stay as they were" in followed.problem
    path.write_text("")
    followed.follow(path)
    assert ONE in followed.text.content
    os.utime(path, (1, 1))
    followed.follow(path)
    assert (followed.text.content, followed.problem) == ("", None)


@pytest.mark.parametrize(
    "content",
    ["al: a".encode("utf-16"), b"#" * 5_000_000, f"client,key\n{ONE},al".encode()],
    ids=["UTF-16", "huge", "CSV"],
)
def test_a_file_that_is_no_keys_file_is_refused(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    with pytest.raises(InputError, match=r"UTF-8|at most|no YAML") as refusal:
        read_key_file(tmp_path / "keys")
    assert ONE not in str(refusal.value)
