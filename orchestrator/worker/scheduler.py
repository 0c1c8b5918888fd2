"""Dynamo's scheduler, which times each step. vLLM imports this module by name. The changed parts are private."""

from typing import Any

from dynamo.vllm import instrumented_scheduler

_publisher = instrumented_scheduler._FpmPublisherThread
# Left alone, it publishes the timings on every network interface.
instrumented_scheduler._FpmPublisherThread = lambda at, **options: _publisher(at.replace("*", "127.0.0.1"), **options)


class InstrumentedScheduler(instrumented_scheduler.InstrumentedScheduler):  # type: ignore[misc]
    def schedule(self, *arguments: Any, **options: Any) -> Any:
        """Left alone, vLLM sends its workers no image whose KV is there, and crashes if a preemption frees that."""
        output = super().schedule(*arguments, **options)
        if not self.use_v2_model_runner:  # which is sent a resumed request anew
            for request in output.scheduled_new_reqs:
                request.mm_features = self.requests[request.req_id].mm_features
        return output
