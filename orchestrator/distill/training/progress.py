"""Callbacks for a trainer of `transformers`."""

import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from .events import is_first_process, tell

_WHOLE = "whole"
_SAVE_EVERY_S, _SAVING_SHARE = 10, 0.05


class Progress(TrainerCallback):
    def __init__(self, stage: str) -> None:
        self._stage = stage

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        tell(stage=self._stage, done=state.global_step, total=state.max_steps)


class Checkpoints(TrainerCallback):
    """By the clock, since a step takes from milliseconds to minutes. A kill can leave the last one in part."""

    def __init__(self) -> None:
        self._due_s = self._asked_s = 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._asked_s = time.monotonic()
        is_due = torch.tensor(int(self._asked_s >= self._due_s), device=args.device)
        if torch.distributed.is_initialized():  # all processes save, or none
            torch.distributed.broadcast(is_due, 0)
        control.should_save = bool(is_due) or state.global_step == state.max_steps

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if is_first_process():
            Path(args.output_dir, f"checkpoint-{state.global_step}", _WHOLE).touch()
        self._due_s = time.monotonic() + max(_SAVE_EVERY_S, (time.monotonic() - self._asked_s) / _SAVING_SHARE)


def last_checkpoint(folder: Path) -> Path | None:
    whole = (mark.parent for mark in folder.glob(f"checkpoint-*/{_WHOLE}"))
    return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
