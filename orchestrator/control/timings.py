"""A sample of a model's engine steps, from which `record` makes a profile."""

from collections import deque

from orchestrator.pools import Role
from orchestrator.scaling.capacity import reads_a_prompt
from orchestrator.scaling.observation import ModelObservation, Step

_STEPS_KEPT, _STEPS_A_TICK = 4000, 4  # so a large pool's sample still spans a quarter of an hour


class StepSample:
    def __init__(self, revisions: list[str]) -> None:
        self.revisions = revisions  # others may run on other GPUs
        self.reading, self.decoding = deque[Step](maxlen=_STEPS_KEPT), deque[Step](maxlen=_STEPS_KEPT)
        self._last: set[Step] = set()

    def add(self, seen: ModelObservation) -> None:
        """A worker shows its latest step until the next has ended."""
        steps = {step: role for role, pool in seen.pools.items() if role is not Role.ENCODE for step in pool.steps}
        new = [(step, role) for step, role in steps.items() if step.duration_s > 0 and step not in self._last]
        reading = [step for step, role in new if role.prefills and reads_a_prompt(step) and not step.decode_requests]
        self.reading += reading[:_STEPS_A_TICK]
        decoding = [step for step, role in new if role.decodes and step.decode_requests and not step.prefill_tokens]
        self.decoding += decoding[:_STEPS_A_TICK]
        self._last = set(steps)
