import pytest

from orchestrator.control.keys import not_replaced, read_keys
from orchestrator.errors import InputError


def read(folder, text):
    (folder / "keys").write_bytes(text.encode())
    return read_keys(folder / "keys")


@pytest.mark.parametrize(
    "text",
    [
        "al: secret-one\n",
        '\ufeff# ours\r\n\r\n"al": "secret-one"  # a note\r\n',
        "al=secret-one",
        "al secret-one",
        "al\tsecret-one\t\n",
        "Staging passwords\nal: secret-one",
        "Quarterly rotation\nal: secret-one",
        "Keys of the search team, 2026-12-01\n\nal: secret-one",
        "Exported 2026-12-01\nal,secret-one",
        "Team: production\nal: secret-one",
        "name,api_token\nal,secret-one,\n,,\n",
        '"Client";"API key"\n"al";"secret-one"',
        "Secret key,Client\nsecret-one,al",
        "sep=;\nteam;client;;token\nsearch-team;al;;secret-one\nsearch-team;bo;;",
        "Our gateway,\nclient,key\nal,secret-one",
        "al: secret-one\nbo:\ncy: ''\ndi: null # left\ned,",
    ],
)
def test_keys_read_the_same_however_they_were_saved(tmp_path, text):
    assert read(tmp_path, text) == {"al": "secret-one"}


@pytest.mark.parametrize(
    "key", ["abcdefghij", "a,b;c:d=e1", "pa$$word-1", "k3y#with#hash", "c2VjcmV0IQ==", "my-secret"]
)
def test_an_odd_key_is_still_a_key(tmp_path, key):
    assert read(tmp_path, f"al: {key}\nbo: secret-two") == {"al": key, "bo": "secret-two"}


@pytest.mark.parametrize(
    "line",
    [
        *(
            "secret-two",
            "bo: short",
            "bo: secret-one",
            "al: secret-two",
            "bo,secret-two,team",
            "bo;search-team;secret-two",
        ),
        *("bo: ${BO_SECRET}", "bo: $BO_SECRET", "bo: '{{.Values.secret}}'", "bo: <secret-here>", "bo=%BO_SECRET%"),
        *("bo: your-secret-here", "bo: CHANGEME", "bo: sk-xxxxxxxxxx", "bo: ********", "client,secret_key"),
    ],
)
def test_a_bad_line_is_named_but_not_quoted(tmp_path, line):
    with pytest.raises(InputError, match="keys:2: ") as refusal:
        read(tmp_path, f"al: secret-one\n{line}\n")
    assert "secret" not in str(refusal.value).rpartition("keys:2")[2].lower()


@pytest.mark.parametrize("text", ["Owner: platform\nal: secret-one", "Staging passwords\nal secret-one"])
def test_a_first_line_that_may_be_a_title_or_a_key_is_refused(tmp_path, text):
    with pytest.raises(InputError, match=r"keys:1: .* if it is a title"):
        read(tmp_path, text)


def test_a_blank_entry_of_a_secret_revokes_and_a_placeholder_is_refused(tmp_path):
    (tmp_path / "al").write_text("secret-one\n")
    (tmp_path / "bo").write_text("\n")
    assert read_keys(tmp_path) == {"al": "secret-one"}
    (tmp_path / "bo").write_text("${KEY_OF_BO}")
    with pytest.raises(InputError, match="placeholder"):
        read_keys(tmp_path)


def test_a_key_that_was_written_over_ends_even_if_the_file_is_broken(tmp_path):
    keys = {"al": "secret-one", "bo": "secret-two", "cy": "secret-three"}
    (tmp_path / "keys").write_text("al: secret-one oops\nbo: gone")
    assert not_replaced(keys, tmp_path / "keys").keys() == {"al", "cy"}
