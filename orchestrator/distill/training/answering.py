"""A model's greedy answers, with no guidance."""

from collections.abc import Sequence
from typing import Any

import torch

from .events import tell

_BATCH_TOKENS, _BATCH_REQUESTS = 16_384, 32


def answers_of(model: Any, tokenizer: Any, prompts: Sequence[list[int]], most: int, stage: str) -> list[dict[str, Any]]:
    stops = model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])} - {None}
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    size = min(max(_BATCH_TOKENS // (len(prompts[order[-1]]) + most), 1), _BATCH_REQUESTS)
    answers: dict[int, dict[str, Any]] = {}
    for start in range(0, len(order), size):
        tell(stage=stage, done=start, total=len(order))
        batch = order[start : start + size]
        padded = tokenizer.pad(
            {"input_ids": [prompts[index] for index in batch]}, padding_side="left", return_tensors="pt"
        )
        with torch.inference_mode():
            rows = model.generate(
                **padded.to(model.device),
                do_sample=False,
                max_new_tokens=most,
                eos_token_id=list(stops),
                pad_token_id=tokenizer.pad_token_id,
            )
        for index, row in zip(batch, rows[:, padded["input_ids"].shape[1] :].tolist(), strict=True):
            end = next((place for place, token in enumerate(row) if token in stops), len(row))
            text = tokenizer.decode(row[:end], skip_special_tokens=True)
            answers[index] = {
                "text": text,
                "input_tokens": len(prompts[index]),
                "output_tokens": min(end + 1, len(row)),
            }
    return [answers[index] for index in range(len(prompts))]
