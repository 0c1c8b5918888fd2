"""What a worker makes of chat templates and of tokens that are part of a character."""

import json

import jinja2
import pytest

from orchestrator.worker.chat_template import has_lost_tools, marking_template
from orchestrator.worker.token_bytes import name_partial_tokens


@pytest.mark.parametrize(
    ("template", "shows_tools"),
    [
        ("{% if tools %}{{ tools | tojson }}{% endif %}", True),
        ("{% generation %}{%- for tool in tools -%}{% endfor %}{% endgeneration %}", True),
        ("\nYou have no tools. {# tools #}{{ messages[0].tools }}{{ messages[0]['tools'] }}", False),
    ],
)
def test_tools_leave_a_mark_in_a_template_that_has_no_place_for_them(tmp_path, monkeypatch, template, shows_tools):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    marking = marking_template(tmp_path, None)
    assert (marking is None) == shows_tools
    if marking:
        plain, with_tools = (jinja2.Template(marking.read_text()).render(messages=[{}], tools=t) for t in (None, [1]))
        assert plain == jinja2.Template(template).render(messages=[{}])
        assert has_lost_tools(list(with_tools), "".join) and not has_lost_tools(list(plain), "".join)


@pytest.mark.parametrize(
    ("piece", "token", "content"),
    [
        ("ĠðŁ", r"bytes:\x20\xf0\x9f", b" \xf0\x9f"),
        ("<0xE9>", r"bytes:\xe9", b"\xe9"),
        ("ï¿½", "\ufffd", b"\xef\xbf\xbd"),
        ("\ufffd", "\ufffd", b"\xef\xbf\xbd"),
    ],
)
def test_part_of_a_character_has_its_own_bytes(piece, token, content):
    entry = {"token_id": 7, "token": "\ufffd", "bytes": [0xEF, 0xBF, 0xBD]}
    name_partial_tokens({"top_logprobs": [[entry]]}, {7: piece}.get)
    assert (entry["token"], bytes(entry["bytes"])) == (token, content)
