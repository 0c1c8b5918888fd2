"""A receiver of OTLP over gRPC, on loopback."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.trace.v1.trace_pb2 import Span

LOGS = ("logs", Span())


@contextmanager
def otlp_receiver():
    """Yields its address, and a growing list of services' names with their spans. Log lines come as `LOGS`."""
    spans = []

    def export(request, _):
        for resource in request.resource_spans:
            (service,) = (one.value.string_value for one in resource.resource.attributes if one.key == "service.name")
            # By its number, since two installed packages bring this protocol, under different names for the field.
            scopes = getattr(resource, resource.DESCRIPTOR.fields_by_number[2].name)
            spans.extend((service, span) for scope in scopes for span in scope.spans)
        return b""

    methods = {"Export": grpc.unary_unary_rpc_method_handler(export, messages.ExportTraceServiceRequest.FromString)}
    service = grpc.method_handlers_generic_handler("opentelemetry.proto.collector.trace.v1.TraceService", methods)
    of_logs = {"Export": grpc.unary_unary_rpc_method_handler(lambda *_: spans.append(LOGS) or b"")}
    logs = grpc.method_handlers_generic_handler("opentelemetry.proto.collector.logs.v1.LogsService", of_logs)
    server = grpc.server(ThreadPoolExecutor(2), [service, logs])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}", spans
    finally:
        server.stop(0)
