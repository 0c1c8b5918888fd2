"""The true bytes of a token that holds only part of a character. Dynamo gives those of U+FFFD for every such token."""

import re
from collections.abc import Callable
from typing import Any

_REPLACEMENT = "\ufffd"
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")  # as SentencePiece writes it
# Byte-level tokenizers write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + index): byte for index, byte in enumerate(_OTHERS)}


def name_partial_tokens(chunk: dict[str, Any], piece_of: Callable[[int], str]) -> None:
    """Names them as OpenAI does, like `bytes:\\xf0\\x9f`. The gateway copies that to the chosen token."""
    for place in chunk.get("top_logprobs") or ():
        for entry in place:
            if _REPLACEMENT in (entry["token"] or "") and (content := _bytes_of(piece_of(entry["token_id"]))):
                entry["bytes"] = list(content)
                if content.decode(errors="replace").encode() != content:  # or it really is U+FFFD
                    entry["token"] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


def _bytes_of(piece: str) -> bytes | None:
    if single := _ONE_BYTE.fullmatch(piece):
        return bytes.fromhex(single[1])
    return bytes(_BYTE_OF[character] for character in piece) if set(piece) <= _BYTE_OF.keys() else None
