"""Why a worker will not take a request, in words for its client. `request` is what Dynamo's frontend made of it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

NO_PLACE_FOR_TOOLS = (
    "`tools` is not supported by this model: its chat template has no place for them. "
    "The spec's `chatTemplate` can name one that has."
)
_MAX_QUOTE_CHARS = 300


def refusal(request: Mapping[str, Any], context_tokens: int, *, asks_for_prompt_logprobs: bool) -> str | None:
    sampling = request.get("sampling_options") or {}
    prompt, answer = len(request["token_ids"]), (request.get("stop_conditions") or {}).get("max_tokens")
    if prompt + (answer or 1) > context_tokens:
        asked = f", and max_tokens is {answer}" if answer else ""
        return f"This model's maximum context length is {context_tokens} tokens. The prompt has {prompt}{asked}."
    if (sampling.get("best_of") or 1) > (sampling.get("n") or 1):
        return "`best_of` is not supported. Ask for `n` choices with `logprobs`, and pick one."
    # The frontend turns `echo` into this, and then echoes nothing.
    if (request.get("output_options") or {}).get("prompt_logprobs") == 1 and not asks_for_prompt_logprobs:
        return "`echo` is not supported. Nor is `prompt_logprobs: 1`, which looks the same to a worker; ask for 0 or 2."
    return None


def unsupported_part(schema: dict[str, Any], is_unsupported: Callable[[dict[str, Any]], bool]) -> str:
    """The innermost subschema at fault, without its own subschemas. vLLM says only that there is one."""
    for value in schema.values():
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, dict) and is_unsupported(inner):
                return unsupported_part(inner, is_unsupported)
    keywords = {keyword: "..." if isinstance(value, dict) else value for keyword, value in schema.items()}
    keywords.pop("description", None)
    return json.dumps(keywords)[:_MAX_QUOTE_CHARS]
