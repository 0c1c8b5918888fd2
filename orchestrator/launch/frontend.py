"""Dynamo's frontend: the OpenAI API and the router."""

import math

from orchestrator.launch.command import Command, Site, entry_point

_BUCKETS_PER_DOUBLING = 2
_DOUBLINGS_EACH_WAY = 5
_INTERNAL_MEDIA = "DYN_MM_ALLOW_INTERNAL"


def frontend_command(site: Site, host: str, port: int, *, has_peers: bool = False) -> Command:
    targets = site.model.targets
    arguments = [
        f"--http-host={host}",
        f"--http-port={port}",
        "--enable-anthropic-api",
        *site.router.frontend_arguments(has_peers=has_peers or bool(site.model.batch)),
    ]
    environment = {
        **site.environment("frontend"),
        **_buckets_around("TTFT", targets.ttft),
        **_buckets_around("ITL", targets.itl),
        "DYN_HTTP_OVERLOAD_STATUS_CODE": "503",  # not 529, which few clients know
        # A stream begins with its first token. Until then a refusal can be a 400, and a lost request be run again.
        "DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "900000",
        # For this long a leaving frontend would answer 503 on connections that clients keep alive. With 0 it closes
        # the idle ones at once, and the others when their streams end.
        "DYN_HTTP_GRACEFUL_SHUTDOWN_TIMEOUT_SECS": "0",
    }
    if allowed := site.model.engine.env.get(_INTERNAL_MEDIA):
        environment[_INTERNAL_MEDIA] = allowed  # the frontend checks an image's URL too
    if site.gateway:
        del environment["DYN_HTTP_OVERLOAD_STATUS_CODE"]  # the gateway tells overload from a lost worker by its 529
        # Outside clients could otherwise choose their workers and their priority, in the body or by header.
        environment["DYN_DISABLE_FRONTEND_NVEXT"] = "1"
        environment["DYN_ENABLE_FORCE_INCLUDE_USAGE"] = "1"  # for the gateway's count, which hides it again
        environment["DYN_HTTP_BODY_LIMIT_MB"] = str(math.ceil(site.gateway.max_body / 2**20))
    policy = site.router.queue_policy()
    options = [f"--drain-timeout={site.model.engine.drain_timeout}"]
    options += [f"--records={site.records}", f"--variant={site.name}"] if site.records else []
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
