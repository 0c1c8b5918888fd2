"""The shared tier's client, called as LMCache calls it."""

import select

from orchestrator.worker.shared_cache.tier import SharedTier


class Caller:
    def __init__(self, config):
        self.tier = SharedTier(config)

    def result_of(self, number):
        assert select.select([self.tier.event_fd()], [], [], 60)[0], "the call never completed"
        ((completed, _, _, results),) = self.tier.drain_completions()
        assert completed == number
        return results

    def save(self, chunks):
        return self.result_of(self.tier.submit_batch_set(_keys(chunks), list(map(memoryview, chunks.values()))))

    def find(self, *names):
        return self.result_of(self.tier.submit_batch_exists(_keys(names)))

    def load(self, name, size):
        buffer = bytearray(size)
        return buffer if self.load_into({name: buffer})[0] else None

    def load_into(self, buffers):
        return self.result_of(self.tier.submit_batch_get(_keys(buffers), list(map(memoryview, buffers.values()))))

    def faults(self):
        _, faults = self.tier.collect()
        return " ".join(f"{sample.labels['store']} {sample.labels['cause']}" for sample in faults.samples)


def _keys(names):
    return [f"model@0@0@{name}" for name in names]
