"""Dynamo's frontend: the OpenAI API and the router."""

import math
from collections.abc import Sequence

from orchestrator.launch.command import Command, Site, entry_point
from router.gateway import Identity

_BUCKETS_PER_DOUBLING = 2
_DOUBLINGS_EACH_WAY = 5
_NEVER_S = 10**8  # the backend ends a drain that takes too long
_INTERNAL_MEDIA = "DYN_MM_ALLOW_INTERNAL"


def frontend_command(
    site: Site,
    host: str,
    port: int,
    *,
    has_peers: bool = False,
    tls: Identity | None = None,
    options: Sequence[str] = (),
) -> Command:
    """With `tls`, it answers only those who have a certificate of the same authority."""
    targets = site.model.targets
    arguments = [
        f"--http-host={host}",
        f"--http-port={port}",
        "--enable-anthropic-api",
        *site.router.frontend_arguments(has_peers=has_peers or bool(site.model.batch)),
    ]
    if tls:
        arguments += [f"--tls-cert-path={tls.certificate}", f"--tls-key-path={tls.key}"]
        arguments.append(f"--tls-client-ca-cert-path={tls.authority}")
    environment = {
        **site.environment("frontend"),
        **_buckets_around("TTFT", targets.ttft),
        **_buckets_around("ITL", targets.itl),
        "DYN_DISABLE_FRONTEND_ADMIN_API": "1",
        # Clients could otherwise choose their workers and their priority, in the body or by header.
        "DYN_DISABLE_FRONTEND_NVEXT": "1",
        "DYN_ENABLE_FORCE_INCLUDE_USAGE": "1",  # for the gateway's count, which hides it again
        "DYN_HTTP_BODY_LIMIT_MB": str(math.ceil(site.gateway.max_body / 2**20)),
        # A stream begins with its first token. Until then a refusal can be a 400, and a lost request be run again.
        "DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "900000",
        # For this long a leaving frontend would answer 503 on connections that are kept alive. With 0 it closes the
        # idle ones at once, and the others when their streams end. With TLS, though, it cuts them all after this time.
        "DYN_HTTP_GRACEFUL_SHUTDOWN_TIMEOUT_SECS": str(_NEVER_S if tls else 0),
    }
    if allowed := site.model.engine.env.get(_INTERNAL_MEDIA):
        environment[_INTERNAL_MEDIA] = allowed  # the frontend checks an image's URL too
    policy = site.router.queue_policy()
    options = [*site.options(), *options]
    options += [f"--records={site.records}"] if site.records else []
    options += ["--file", f"router-policy-config={policy}"] if policy else []
    return Command(entry_point("frontend", options, arguments), environment)


def _buckets_around(histogram: str, target_s: float) -> dict[str, str]:
    """Put a bucket's edge on the target, so that the share of misses can be read off."""
    spread = 2**_DOUBLINGS_EACH_WAY
    return {
        f"DYN_METRICS_{histogram}_MIN": str(target_s / spread),
        f"DYN_METRICS_{histogram}_MAX": str(target_s * spread),
        f"DYN_METRICS_{histogram}_COUNT": str(2 * _DOUBLINGS_EACH_WAY * _BUCKETS_PER_DOUBLING + 1),
    }
