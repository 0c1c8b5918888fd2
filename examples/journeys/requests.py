"""Turns activity logs into a batch file: python -m examples.journeys.requests MODEL < LOGS > REQUESTS"""

import json
import sys
from pathlib import Path

INSTRUCTION = Path(__file__).with_name("prompt.txt").read_text(encoding="utf-8")
EXAMPLE_LOG = {"language": "English", "activity": ["searched: growing basil in pots", "saved: balcony planters"]}
EXAMPLE_ANSWER = {"journeys": [{"name": "Growing basil in pots", "stage": "planning"}]}


def as_data(log):
    # As JSON, a user's text cannot end its own string, and without "<" it cannot spell the chat template's tokens.
    text = json.dumps({"language": log["language"], "activity": log["activity"]}, ensure_ascii=False)
    return text.replace("<", "\\u003c")


def request_for(log, model):
    messages = [  # what all requests share comes first, so that its KV is computed once
        {"role": "system", "content": INSTRUCTION},
        {"role": "user", "content": as_data(EXAMPLE_LOG)},
        {"role": "assistant", "content": json.dumps(EXAMPLE_ANSWER)},
        {"role": "user", "content": as_data(log)},
    ]
    body = {"model": model, "messages": messages, "max_tokens": 200, "temperature": 0.2}
    return {"custom_id": log["user"], "method": "POST", "url": "/v1/chat/completions", "body": body}


if __name__ == "__main__":
    for line in filter(str.strip, sys.stdin):
        print(json.dumps(request_for(json.loads(line), sys.argv[1])))
