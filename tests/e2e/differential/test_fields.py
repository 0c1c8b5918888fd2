"""Every field of OpenAI's two requests does what the table in the docs says, on the real engine behind the gateway."""

import json
import re
from pathlib import Path

import httpx
import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatRequest
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionRequest

from tests.support.differential import AGGREGATED, SPLIT

pytestmark = [pytest.mark.cpu_engine, pytest.mark.timeout(1200)]

ROWS = [line.split("|")[1:3] for line in Path("docs/api.md").read_text().splitlines() if line.startswith("| `")]
TREATMENT = {field: treatment.split()[0] for fields, treatment in ROWS for field in re.findall(r"`(\w+)`", fields)}
CHAT, COMPLETION = "chat/completions", "completions"
FIELDS = {CHAT: ChatRequest.__annotations__, COMPLETION: CompletionRequest.__annotations__}

FUNCTION = {"name": "wave", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = '<tool_call>{"name": "wave", "arguments": {}}</tool_call>'
VALUES = {
    "user": "u",
    "metadata": {"team": "search"},
    "store": True,
    "service_tier": "flex",
    "prediction": {"type": "content", "content": "text"},
    "prompt_cache_key": "key",
    "best_of": 2,
    "echo": True,
    "functions": [FUNCTION],
    "function_call": "auto",
    "moderation": {"model": "any"},
    "verbosity": "low",
    "safety_identifier": "id",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "implicit"},
    "logit_bias": {"5": 100},
    "suffix": "end",
    "audio": {"voice": "alloy", "format": "wav"},
    "modalities": ["text", "audio"],
    "web_search_options": {},
}


class Route:
    def __init__(self, up, path):
        self.url, self.is_chat = f"{up.url}/v1/{path}", path == CHAT

    def post(self, **fields):
        given = {"messages": [{"role": "user", "content": "Hello"}]} if self.is_chat else {"prompt": "Hello"}
        return httpx.post(
            self.url, json={"model": SPLIT, "max_tokens": 6, "temperature": 0} | given | fields, timeout=60
        )

    def body(self, **fields):
        answer = self.post(**fields)
        assert answer.is_success, answer.text
        return answer.json()

    def choice(self, **fields):
        return self.body(**fields)["choices"][0]

    def text(self, **fields):
        choice = self.choice(**fields)
        return choice["message"]["content"] if self.is_chat else choice["text"]

    def calls(self, **fields):
        return self.choice(max_tokens=100, **fields)["message"].get("tool_calls") or []

    def repeats_itself(self, **fields):
        """A negative penalty rewards the tokens that it has used."""
        return self.text(max_tokens=30, **fields) != self.text(max_tokens=30)

    def stops_at_its_own_words(self):
        text = self.text()
        stop = re.findall("[a-z]{2}", text)[-1]
        return self.text(stop=[stop]) == text[: text.index(stop)]


PROOFS = {
    "model": lambda route: route.text(model=f"{SPLIT}-tuned") != route.text(),
    "messages": lambda route: route.text(messages=[{"role": "user", "content": "Other"}]) != route.text(),
    "prompt": lambda route: route.text(prompt="Other") != route.text(),
    "max_tokens": lambda route: route.body(max_tokens=3)["usage"]["completion_tokens"] == 3,
    "max_completion_tokens": lambda route: route.body(max_completion_tokens=3)["usage"]["completion_tokens"] == 3,
    "n": lambda route: len(route.body(n=3, temperature=1)["choices"]) == 3,
    "temperature": lambda route: route.text(temperature=2, seed=1) != route.text(),
    "top_p": lambda route: route.text(temperature=2, seed=1, top_p=1e-6) == route.text(),
    "seed": lambda route: len({route.text(temperature=2, seed=seed) for seed in (1, 1, 2)}) == 2,
    "stop": Route.stops_at_its_own_words,
    "frequency_penalty": lambda route: route.repeats_itself(frequency_penalty=-2),
    "presence_penalty": lambda route: route.repeats_itself(presence_penalty=-2),
    "logprobs": lambda route: route.choice(logprobs=route.is_chat or 1)["logprobs"],
    "top_logprobs": lambda route: (
        len(route.choice(logprobs=True, top_logprobs=3)["logprobs"]["content"][0]["top_logprobs"]) == 3
    ),
    "stream": lambda route: route.post(stream=True).text.count("data: {") > 1,
    "stream_options": lambda route: (
        '"total_tokens"' in route.post(stream=True, stream_options={"include_usage": True}).text
    ),
    "response_format": lambda route: (
        json.loads(route.text(max_tokens=20, response_format=schema_format({"enum": ["yes"]}))) == "yes"
    ),
    # So small a model calls nothing by itself.
    "tools": lambda route: len(route.calls(tools=TOOLS, guided_choice=[CALL + CALL])) == 2,
    "tool_choice": lambda route: route.calls(
        tools=TOOLS, tool_choice={"type": "function", "function": {"name": "wave"}}
    ),
    "parallel_tool_calls": lambda route: (
        len(route.calls(tools=TOOLS, guided_choice=[CALL + CALL], parallel_tool_calls=False)) == 1
    ),
    "reasoning_effort": lambda route: route.text(reasoning_effort="low") != route.text(reasoning_effort="high"),
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize(("path", "field"), [(path, field) for path in FIELDS for field in FIELDS[path]])
def test_a_field_is_honoured_harmless_or_refused_by_name(up, path, field):
    route = Route(up, path)
    if field not in TREATMENT:  # newer than the table
        answer = route.post(**{field: "any"})
        assert answer.status_code == 400 and field in answer.text
    elif TREATMENT[field] == "honoured":
        assert PROOFS[field](route)
    elif TREATMENT[field] == "harmless":
        assert route.text(**{field: VALUES[field]}) == route.text()
    else:
        answer = route.post(**{field: VALUES[field]})
        assert answer.status_code == 400 and f"`{field}`" in answer.json()["error"]["message"]


@pytest.mark.parametrize("model", [SPLIT, AGGREGATED, f"{SPLIT}-tuned"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": "word " * 5000}]}, "maximum context length is 384 tokens"),
        ({"max_tokens": 380}, "max_tokens is 380"),
        ({"response_format": schema_format({"items": {"type": "array", "uniqueItems": True}})}, "uniqueItems"),
        ({"extra_body": {"guided_regex": "("}}, "regex"),
    ],
)
def test_an_error_has_its_cause_in_openais_shape(up, model, stream, fields, cause):
    client = openai.OpenAI(base_url=f"{up.url}/v1", api_key="unused")
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(
            **{"model": model, "messages": [{"role": "user", "content": "Hello"}], "stream": stream} | fields
        )
    error = refused.value.response.json()["error"]
    assert cause in error["message"] and (error["type"], error["param"]) == ("invalid_request_error", None)
