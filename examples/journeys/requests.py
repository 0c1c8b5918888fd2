"""Turns activity logs into a batch file: python -m examples.journeys.requests MODEL < LOGS > REQUESTS"""

import json
import sys
from pathlib import Path

INSTRUCTION = Path(__file__).with_name("prompt.txt").read_text(encoding="utf-8")


def request_for(log, model):
    # What all requests share comes first, so that its KV is computed once. As JSON, a user's text cannot end its own
    # string, and without "<" it cannot spell the chat template's special tokens.
    data = json.dumps({"language": log["language"], "activity": log["activity"]}, ensure_ascii=False).replace(
        "<", "\\u003c"
    )
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": data}]
    body = {"model": model, "messages": messages, "max_tokens": 200, "temperature": 0.2}
    return {"custom_id": log["user"], "method": "POST", "url": "/v1/chat/completions", "body": body}


if __name__ == "__main__":
    for line in filter(str.strip, sys.stdin):
        print(json.dumps(request_for(json.loads(line), sys.argv[1])))
