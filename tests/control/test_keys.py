import pytest

from orchestrator.control.keys import read_keys
from orchestrator.errors import InputError


@pytest.mark.parametrize(
    "text", ["al: secret-one\n", '\ufeff# ours\r\n\r\n"al": "secret-one"  # a note\r\n', "al=secret-one"]
)
def test_keys_read_the_same_however_they_were_saved(tmp_path, text):
    (tmp_path / "keys").write_bytes(text.encode())
    assert read_keys(tmp_path / "keys") == {"al": "secret-one"}


@pytest.mark.parametrize("line", ["secret-two", "bo: short", "bo: secret-one", "al: secret-two"])
def test_a_bad_line_is_named_but_not_quoted(tmp_path, line):
    (tmp_path / "keys").write_text(f"al: secret-one\n{line}\n")
    with pytest.raises(InputError, match="keys:2: ") as refusal:
        read_keys(tmp_path / "keys")
    assert "secret" not in str(refusal.value).rpartition("keys:2")[2]
