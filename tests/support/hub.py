"""A model hub that takes commits, and that can stop listing files or stop answering."""

import hashlib
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from json import dumps

from huggingface_hub import constants


class Hub:
    def __init__(self):
        self.url, self.lists_files, self.is_up = None, True, True
        self._commits, self._heads = {}, {}

    def commit(self, repository, files):
        name = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self._commits[repository, name] = {path: text.encode() for path, text in files.items()}
        self._heads[repository] = name
        return name

    def answer(self, path):
        """A status, headers and a body."""
        route = re.fullmatch(r"/(?:api/models/)?([^/]+/[^/]+)/(resolve|tree)/([^/?]+)/?([^?]*).*", path)
        if not route or (route[2] == "tree" and not self.lists_files):
            return 404, {}, b""
        repository, action, revision, name = route.groups()
        if repository not in self._heads:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self._heads[repository] if revision == "main" else revision
        if (files := self._commits.get((repository, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if action == "tree":
            listing = [{"type": "file", "path": p, "size": len(b), "oid": _etag(b)} for p, b in files.items()]
            return 200, {}, dumps(listing).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_etag(files[name])}"'}, files[name]


def _etag(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def running_hub(host="127.0.0.1"):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not hub.is_up:
                return  # the connection is closed without an answer
            status, headers, body = hub.answer(self.path)
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        hub.url = f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()


def use_hub(patch, home, url=None):
    """Gives this process and its children that hub, or none, and a cache in `home`."""
    settings = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_ASSETS_CACHE": home / "assets"}
    for name, path in settings.items():
        patch.setenv(name, str(path))
        patch.setattr(constants, name, str(path))  # the hub's client has read the environment already
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")  # where boto3 would look for credentials
    patch.setenv("HF_HUB_OFFLINE", "0" if url else "1")
    patch.setattr(constants, "HF_HUB_OFFLINE", not url)
    if url:
        patch.setenv("HF_ENDPOINT", url)
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
