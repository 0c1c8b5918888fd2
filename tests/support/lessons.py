"""Requests with a teacher's answers."""

import json

SYSTEM = {"role": "system", "content": "A long instruction, which only the teacher needs in order to do this well."}


def write_lesson(folder, rows, system=(SYSTEM,)):
    """A row is a prompt, its answer or None, and perhaps a finish reason."""
    with (folder / "requests.jsonl").open("w") as requests, (folder / "answers.jsonl").open("w") as answers:
        for number, (prompt, answer, *finish) in enumerate(rows):
            body = {"model": "teacher", "messages": [*system, {"role": "user", "content": prompt}]}
            print(json.dumps({"custom_id": f"row-{number}", "body": body}), file=requests)
            choice = {"message": {"content": answer}, "finish_reason": next(iter(finish), "stop")}
            if answer is not None:
                print(
                    json.dumps({"custom_id": f"row-{number}", "response": {"body": {"choices": [choice]}}}),
                    file=answers,
                )
    return folder / "requests.jsonl", folder / "answers.jsonl"
