"""Batch files."""

import json


def row(name, padding="", **body):
    body = {"model": "m", "messages": [{"role": "user", "content": name + padding}], **body}
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}) + "\n"


def write_rows(folder, count, padding="", **body):
    ids = [f"row-{index:05}" for index in range(count)]
    with (folder / "in.jsonl").open("w") as file:
        file.writelines(row(name, padding, **body) for name in ids)
    return ids


def ids_in(path):
    return sorted(json.loads(line)["custom_id"] for line in path.read_text().splitlines())
