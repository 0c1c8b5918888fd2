"""What a student is taught to write, and where it may be published."""

import jinja2
import pytest

from orchestrator.distill.publishing import Destination
from orchestrator.distill.training.chat import Chat
from orchestrator.errors import InputError

END = "<|im_end|>"


class Tokenizer:
    """A token for each character, and one for the end of a turn."""

    eos_token_id = "eos"

    def __init__(self, content):
        self.chat_template = (
            f"{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{{{{ {content} }}}}{END}\n{{% endfor %}}"
            "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        )

    def apply_chat_template(self, messages, add_generation_prompt, tokenize):
        return jinja2.Template(self.chat_template).render(
            messages=messages, add_generation_prompt=add_generation_prompt
        )

    def encode(self, text, add_special_tokens):
        return [END if character == "\0" else character for character in text.replace(END, "\0")]


@pytest.mark.parametrize("answer", ["en", "d", "end", "im", "|", ">", "assistant", "de"])
@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_a_student_learns_the_answer_and_then_the_end_token(answer, content):
    question = [{"role": "user", "content": "Which language?"}]
    assert Chat(Tokenizer(content)).answer(question, {}, answer) == [*answer, END]


@pytest.mark.parametrize(
    "target",
    [
        "models:/x@latest",
        "models:/x@LATEST",
        "models:/x@v2",
        "models:/x@a b",
        "models:/a:b@live",
        "wandb://e/p/a b:live",
    ],
)
def test_a_name_that_the_registry_would_refuse_is_refused_before_any_training(target):
    with pytest.raises(InputError, match=r"--publish: (MLflow|W&B) (keeps|takes)"):
        Destination.of(None, target)
