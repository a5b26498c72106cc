"""Serves folders on loopback as the hub's repositories, for the hub's own client to download."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "c0ffee" * 6 + "0123"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlparse(self.path).path).split("/")[1:]
        is_api = parts[0] == "api"
        parts = parts[2:] if is_api else parts
        repository = "/".join(parts[:2])
        folder = self.server.repositories.get(repository)
        if folder is None:
            return self.reply(b"", code=404)
        if not is_api:
            return self.reply(folder.joinpath(*parts[4:]).read_bytes())
        files = [
            {"type": "file", "path": str(p.relative_to(folder)), "size": p.stat().st_size}
            | {"oid": hashlib.sha1(p.read_bytes()).hexdigest()}
            for p in folder.rglob("*")
            if p.is_file()
        ]
        answer = files if "tree" in parts else {"id": repository, "sha": COMMIT}
        return self.reply(json.dumps(answer).encode())

    do_HEAD = do_GET

    def reply(self, body, code=200):
        self.send_response(code)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(repositories):
    """Gives the endpoint. `repositories` has a folder for each id."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories = repositories
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
