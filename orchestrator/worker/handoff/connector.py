"""vLLM's NIXL connector, changed so that decode takes no KV that it cannot vouch for, and computes the prompt instead.

vLLM imports this module by name. The parts that it changes are private.
"""

import math
import time
from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import connector, pull_scheduler, pull_worker
from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from ..kv_identity import weights_digest
from .leases import CHOICES, EXPIRY, LEASE_PORT, REQUEST_ID, UNSPENT, Leases, Ticket, keep_renewing, serve

_MIN_TIME_TO_READ_S = 5
_FIRST_CHOICE = "0_"  # vLLM's prefix to the id of a request with several
_PROMPT_TOKENS, _WEIGHTS = "trimtab_prompt_tokens", "trimtab_weights"
_logger = init_logger("vllm.trimtab")


class _Scheduler(pull_scheduler.NixlPullConnectorScheduler):  # type: ignore[misc]
    """Both ends of a handoff, since a worker whose role has changed is at both for a while.

    Prefill keeps the leases itself. Its workers hold blocks until they are read, or until it ends their lease.
    A read frees those blocks, so on decode only a request's first choice reads. The others find its KV in the cache.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # vLLM compares only the model's path, whose files can change while a pool grows.
        self._weights = weights_digest(Path(self.vllm_config.model_config.model))
        self._leases = Leases()
        self._readers: dict[str, Any] = {}  # by the id of prefill's request
        if self.vllm_config.kv_transfer_config.is_kv_producer:
            self._lease_port = serve(self._leases, self.side_channel_host).server_address[1]
        if self.vllm_config.kv_transfer_config.is_kv_consumer:
            keep_renewing(self._unspent_tickets)

    def _unspent_tickets(self) -> list[Ticket]:
        tickets = [reader.kv_transfer_params for reader in self._readers.copy().values()]
        return [ticket for ticket in tickets if ticket[UNSPENT]]

    def on_new_request(self, request: Any) -> None:
        if not (ticket := _handed_over(request)):
            super().on_new_request(request)
        elif ticket["remote_engine_id"] == self.engine_id:  # it read the prompt itself, so its own cache has the KV
            ticket[UNSPENT] = False
            self._leases.extend([ticket[REQUEST_ID]], 0)
        elif ticket[CHOICES] == 1 or request.request_id.startswith(_FIRST_CHOICE):
            self._readers[ticket[REQUEST_ID]] = request
        else:
            ticket[UNSPENT] = False

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        if ticket := _handed_over(request):
            reader = self._readers.get(ticket[REQUEST_ID], request)
            if reader is not request and reader.status < RequestStatus.RUNNING:
                return None, False  # ask again at the next step
            if ticket[UNSPENT] and (flaw := self._flaw(ticket, request)):
                _logger.warning("Computing the prompt of %s on decode: %s", request.request_id, flaw)
                ticket[UNSPENT] = False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)  # type: ignore[no-any-return]

    def _flaw(self, ticket: Ticket, request: Any) -> str | None:
        if ticket[EXPIRY] - time.monotonic() < _MIN_TIME_TO_READ_S:
            return "the lease on its KV is over, or was not confirmed"
        if ticket[_WEIGHTS] != self._weights:
            return "prefill has loaded other weights; restart the workers that began before the model's files changed"
        if ticket[_PROMPT_TOKENS] != (tokens := self._get_remote_prefill_token_count(request.num_prompt_tokens)):
            return f"prefill made {ticket[_PROMPT_TOKENS]} tokens of it, and decode {tokens}"
        return None

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, Ticket | None]:
        if (read := _handed_over(request)) and self._readers.get(read[REQUEST_ID]) is request:
            del self._readers[read[REQUEST_ID]]
        is_leased, ticket = super().request_finished(request, block_ids)
        if is_leased:
            self._reqs_need_send[request.request_id] = math.inf
            self._leases.grant(request.request_id)
        if ticket:
            ticket |= {LEASE_PORT: self._lease_port, _PROMPT_TOKENS: request.num_prompt_tokens, _WEIGHTS: self._weights}
        return is_leased, ticket

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        self._reqs_need_send.update(dict.fromkeys(self._leases.pop_expired(), 0.0))
        return super().build_connector_meta(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._leases.forget(connector_output.finished_sending or ())
        super().update_connector_output(connector_output)


def _handed_over(request: Any) -> Ticket | None:
    """Prefill's ticket, if the request has come to decode with one."""
    return request.kv_transfer_params if LEASE_PORT in (request.kv_transfer_params or ()) else None


class _Worker(pull_worker.NixlPullConnectorWorker):  # type: ignore[misc]
    """Fails a read that would begin after the end of its lease, or that was not seen to end before it."""

    def _read_blocks_for_req(self, req_id: str, meta: Any) -> None:
        if _is_late(meta):
            self._handle_failed_transfer(req_id, None, self._recv_failures)
        else:
            super()._read_blocks_for_req(req_id, meta)

    def _pop_done_transfers(self, transfers: Any) -> tuple[set[str], set[str]]:
        done, failed = super()._pop_done_transfers(transfers)
        for req_id in done - failed:
            if _is_late(self._recving_metadata[req_id]):
                self._handle_failed_transfer(req_id, None, failed)
        return done, failed


def _is_late(read: Any) -> bool:
    # One without blocks only tells prefill that it may free them.
    return any(read.local_block_ids) and time.monotonic() >= read.remote.blocks_expiry_time


class NixlConnector(connector.NixlPullConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        connector.NixlBaseConnector.__init__(self, vllm_config, role, kv_cache_config)
        if role is KVConnectorRole.WORKER:
            self.connector_worker = _Worker(vllm_config, self.engine_id, kv_cache_config)
        else:
            self.connector_scheduler = _Scheduler(vllm_config, self.engine_id, kv_cache_config)
