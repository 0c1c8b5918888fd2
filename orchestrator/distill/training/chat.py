"""Conversations as the tokens that the served model will see."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from .events import Refusal

Messages = Sequence[Mapping[str, str]]
IGNORED = -100  # a label that the loss passes over
_MARK = "\ue000"  # of private use, so no template has it


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise Refusal("--student: this model has no chat template; give the one that will serve as --chat-template")
        self.tokenizer = tokenizer

    def prompt(self, messages: Messages, options: Mapping[str, Any]) -> list[int]:
        return self._encoded(self._rendered(messages, options, is_open=True))

    def answer(self, messages: Messages, options: Mapping[str, Any], text: str) -> list[int]:
        """Tokenized apart from the prompt, as it will be generated, and up to the token that ends the turn."""
        prompt = self._rendered(messages, options, is_open=True)
        whole, marked = (
            self._rendered([*messages, {"role": "assistant", "content": content}], options, is_open=False)
            for content in (text, _MARK)
        )
        # The text itself cannot show where it ends: `end` is also found in `<|im_end|>`.
        closing = marked.rpartition(_MARK)[2]
        written = whole.removeprefix(prompt).removesuffix(closing)
        if whole == prompt + written + closing and text.strip() in written:
            return self._encoded(written) + (self._encoded(closing.rstrip()) or [self.tokenizer.eos_token_id])
        return [*self._encoded(text), self.tokenizer.eos_token_id]  # the template rewrites earlier turns

    def _rendered(self, messages: Messages, options: Mapping[str, Any], *, is_open: bool) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(messages, add_generation_prompt=is_open, tokenize=False, **options)
            )
        except jinja2.TemplateError as error:
            raise Refusal(f"the student's chat template refuses the messages: {error}") from None

    def _encoded(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))
