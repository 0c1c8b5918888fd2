import pytest

from orchestrator.worker.refusals import refusal, unsupported_part


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "is_refused"), [(99, None, False), (100, None, True), (60, 40, False), (60, 41, True)]
)
def test_prompt_and_answer_must_fit_the_context_together(prompt, max_tokens, is_refused):
    request = {"token_ids": [1] * prompt, "stop_conditions": {"max_tokens": max_tokens}}
    cause = refusal(request, 100, asks_for_prompt_logprobs=False)
    assert (f"is 100 tokens. The prompt has {prompt}" in cause) if is_refused else cause is None


def test_the_innermost_subschema_at_fault_is_quoted():
    tags = {"type": "array", "description": "long " * 100, "items": {"type": "string"}, "uniqueItems": True}
    schema = {"anyOf": [{"type": "null"}, {"properties": {"id": {"type": "integer"}, "tags": tags}}]}
    quoted = unsupported_part(schema, lambda part: "uniqueItems" in str(part))
    assert quoted == '{"type": "array", "items": "...", "uniqueItems": true}'
