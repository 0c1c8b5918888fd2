"""Notices `tools` in a request for a model whose chat template has no place for them.

The frontend would drop them in silence, and it hides the words of a template's own error. So such a template is made
to begin the prompt with a mark when it is given tools, and the worker refuses a prompt that has the mark.
"""

import hashlib
import itertools
import json
import tempfile
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2

FLAG = "custom-jinja-template"
_MARK = "trimtab has left out the tools"


def marking_template(model: Path, custom: Path | None) -> Path | None:
    """A file to use as the template. None if the model has none, or one that shows tools."""
    template = custom.read_text() if custom else _template_of(model)
    if template is None or shows_tools(template):
        return None
    marking = f"{{{{ '{_MARK} ' if tools else '' }}}}{template}"
    file = Path(tempfile.gettempdir(), f"trimtab-{hashlib.sha256(marking.encode()).hexdigest()[:16]}.jinja")
    draft = file.with_suffix(f".{uuid.uuid4().hex}")  # other workers may be reading, or writing the same
    draft.write_text(marking)
    return draft.replace(file)


def shows_tools(template: str) -> bool:
    """Whether it reads the variable. It is not parsed, since templates have tags that plain Jinja does not know."""
    tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template) if kind != "whitespace"]
    return any(token == ("name", "tools") and before[1] != "." for before, token in itertools.pairwise(tokens))


def has_lost_tools(token_ids: Sequence[int], decode: Callable[[Sequence[int]], str]) -> bool:
    return _MARK in decode(token_ids[: len(_MARK) + 2])


def _template_of(model: Path) -> str | None:
    if (file := model / "chat_template.jinja").exists():
        return file.read_text()
    for file in (model / "chat_template.json", model / "tokenizer_config.json"):
        if file.exists() and (template := json.loads(file.read_bytes()).get("chat_template")):
            return template if isinstance(template, str) else None  # of several, one is for tools
    return None
