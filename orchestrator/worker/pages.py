"""A small HTTP server beside the engine or the frontend, which offers a few pages and nothing else."""

import hmac
import http.client
import http.server
import socket
import threading
from collections.abc import Callable, Mapping
from urllib.parse import parse_qsl, urlsplit

from orchestrator.shared.worker_api import token_header


def serve_pages(host: str, port: int, pages: Mapping[str, Callable[..., bytes]]) -> None:
    """`pages` are by method and path, and take the query's fields. A POST needs the deployment's token, if any."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            if not (page := pages.get(f"{self.command} {url.path}")):
                self.send_error(http.client.NOT_FOUND)
                return
            body = page(**dict(parse_qsl(url.query)))
            self.send_response(http.client.OK)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self) -> None:
            given = ((self.headers.get(name, "").encode(), token.encode()) for name, token in token_header().items())
            if all(hmac.compare_digest(*pair) for pair in given):
                self.do_GET()
            else:
                self.send_error(http.client.UNAUTHORIZED)

        def log_message(self, *_: object) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    threading.Thread(target=Server((host, port), Handler).serve_forever, daemon=True).start()
