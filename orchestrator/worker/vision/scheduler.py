"""Dynamo's scheduler, for a vision model. vLLM imports this module by name. The parts that it changes are private."""

from typing import Any

from dynamo.vllm import instrumented_scheduler


class InstrumentedScheduler(instrumented_scheduler.InstrumentedScheduler):  # type: ignore[misc]
    def schedule(self, *arguments: Any, **options: Any) -> Any:
        """Left alone, vLLM sends its workers no image whose KV is there, and crashes if a preemption frees that."""
        output = super().schedule(*arguments, **options)
        if not self.use_v2_model_runner:  # which is sent a resumed request anew
            for request in output.scheduled_new_reqs:
                request.mm_features = self.requests[request.req_id].mm_features
        return output
