"""A tokenizer for mock workers, made here so that they need no hub.

Dynamo's frontend counts and hashes a prompt's tokens, and turns the mocker's random ids into text. For that it needs a
tokenizer that loses nothing. A common word is one token, as in a real one. Other words go in pieces of up to three
letters, and anything else byte by byte.
"""

import hashlib
import itertools
import json
import uuid
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase
from typing import Any

# Each is one token, with its leading space, in the common tokenizers too.
COMMON_WORDS = (  # noqa: SIM905
    "the of and to in is that for it as with was on be at by this had not are but from or have an they which one you "
    "were all we when there can more if out so up what about into than them only other new some time these two may "
    "then do first any like now my such our over"
).split()

_START, _END = "<|im_start|>", "<|im_end|>"
_CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    # The mocker ignores a cache's salt. So the gateway gives each client a first token of its own.
    "{% for message in messages %}{% if loop.first and client_token is defined %}{{ client_token }}"
    "{% else %}<|im_start|>{% endif %}{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content or [] %}{{ part.text or '' }}{% endfor %}{% endif %}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WHOLE_WORDS = [*(word for word in COMMON_WORDS if len(word) > 3), "system", "user", "assistant"]
_SPOKEN = ("bflmnrstv", "aeiou") * 2  # the letters of an answer's made-up words, such as "lira" and "soma"
_WORD = f" ?(?:{'|'.join(_WHOLE_WORDS)})| {''.join(f'[{letters}]' for letters in _SPOKEN)}"
_PIECE = f"(?:{_WORD})(?![a-z])| ?[a-z]{{1,3}}| ?[A-Z][a-z]?"
# Byte-level tokenizers write each byte as a printable character, and so a space as this one.
_SPACE = "\u0120"
_BYTES = [chr(code) for code in (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144))]


def write_tokenizer(parent: Path) -> Path:
    """A model's folder without weights. Its name depends on its content alone, so every worker gives the same one."""
    files = {name: json.dumps(content) for name, content in _files().items()}
    folder = parent / f"tokenizer-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        if not (folder / name).exists():
            draft = folder / f".{uuid.uuid4().hex}"  # others may be reading, or writing the same
            draft.write_text(text)
            draft.replace(folder / name)
    return folder


def _pieces() -> list[str]:
    # The mocker answers with ids from 1,000 to 1,999. These take them, so that each is a word that can be streamed.
    spoken = [_SPACE + "".join(letters) for letters in itertools.product(*_SPOKEN)]
    short = ["".join(letters) for count in (1, 2, 3) for letters in itertools.product(ascii_lowercase, repeat=count)]
    capitals = [first + second for first in ascii_uppercase for second in ("", *ascii_lowercase)]
    words = [space + word for word in (*_WHOLE_WORDS, *short, *capitals) for space in ("", _SPACE)]
    return list(dict.fromkeys([_START, _END, *_BYTES, *spoken, *words]))


def _files() -> dict[str, dict[str, Any]]:
    ids = {piece: index for index, piece in enumerate(_pieces())}
    as_written = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": _PIECE}, "behavior": "Isolated", "invert": False}
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": ids[t], "content": t, "special": True, **as_written} for t in (_START, _END)],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
            "model": {"type": "BPE", "vocab": ids, "merges": [], "ignore_merges": True},
            "decoder": byte_level,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": _END,
            "chat_template": _CHAT_TEMPLATE,
        },
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": len(ids),
            "eos_token_id": ids[_END],
        },
    }
