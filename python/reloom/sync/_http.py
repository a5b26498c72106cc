"""JSON over HTTP to one server. http.client uses no proxy and follows no redirect, so the API key
reaches that server alone."""

import http.client
import json
import socket
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from reloom._error import Error

_QUOTED_CHARACTERS = 600


@dataclass(frozen=True)
class Reply:
    status: int
    # Some servers repeat their key when asked for their settings.
    text: str = field(repr=False)

    @property
    def body(self) -> Any:
        """The parsed text, or None if it is not JSON."""
        try:
            return json.loads(self.text)
        except ValueError:
            return None

    @property
    def ok(self) -> bool:
        body = self.body
        return self.status == 200 and not (isinstance(body, dict) and body.get("success") is False)


def _checked(key: str | None) -> str | None:
    """http.client would quote a bad one in its error."""
    if key and not (isinstance(key, str) and key.isascii() and key.isprintable()):
        raise Error("an API key must be printable ASCII; does it end in a newline?")
    return key


class Server:
    """Threads may share it. Its errors name the request, and the caller adds the URL."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        # A bad URL is not quoted: it may hold a secret.
        try:
            parts = urlsplit(url)
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            raise Error("an engine's URL has a bad host or port") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise Error("an engine's URL should look like http://host:port")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise Error("an engine's URL may hold no user, query or fragment; use api_key")
        self._host, self._root = parts.hostname, parts.path.rstrip("/")
        self._secure = parts.scheme == "https"
        self._timeout = timeout
        self._api_key = _checked(api_key)
        self._keys_by_path: dict[str, str | None] = {}
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"

    def __repr__(self) -> str:
        return f"<server at {self.url}>"

    def use_admin_key(self, key: str, except_for: Sequence[str]) -> None:
        self._keys_by_path = dict.fromkeys(except_for, self._api_key)
        self._api_key = _checked(key)

    def get(self, path: str) -> Any:
        """The JSON of a successful reply, or None if it has none."""
        return self.accept(path, self.request("GET", path))

    def post(self, path: str, body: Any = None, *, patient: bool = False) -> Any:
        reply = self.request("POST", path, {} if body is None else body, patient=patient)
        return self.accept(path, reply)

    def request(self, method: str, path: str, body: Any = None, *, patient: bool = False) -> Reply:
        """Raises only if no reply comes. A `patient` caller times the wait for it itself."""
        headers = {"Content-Type": "application/json"}
        if key := self._keys_by_path.get(path, self._api_key):
            headers["Authorization"] = f"Bearer {key}"
        data = None if body is None else json.dumps(body).encode()
        connect = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        try:
            with closing(connect(self._host, self._port, timeout=self._timeout)) as connection:
                connection.request(method, self._root + path, data, headers)
                if patient:
                    connection.sock.settimeout(None)
                response = connection.getresponse()
                return Reply(response.status, response.read().decode(errors="replace"))
        except TimeoutError:
            reason = f"no reply within {self._timeout:g} s"
        except (OSError, http.client.HTTPException) as error:
            reason = f"no reply: {self.quote(str(error))}"
        raise Error(f"{path}: {reason}")

    def accept(self, path: str, reply: Reply) -> Any:
        body = reply.body
        if reply.ok:
            return body
        said = body.get("message", reply.text) if isinstance(body, dict) else reply.text
        message = f"{path}: HTTP {reply.status}: {self.quote(str(said))}"
        if reply.status in (401, 403):
            message += "; pass the server's key as api_key"
        elif 300 <= reply.status < 400:
            message += "; redirects are not followed, so give the engine's own URL"
        raise Error(message)

    def quote(self, text: str) -> str:
        """The server's words, fit for a message: short, on one line and without the key."""
        keys = [key for key in {self._api_key, *self._keys_by_path.values()} if key]
        for key in sorted(keys, key=len, reverse=True):
            for form in (key, json.dumps(key)[1:-1], repr(key)[1:-1]):
                text = text.replace(form, "<api key>")
        return repr(text.strip()[:_QUOTED_CHARACTERS])

    def is_on_this_host(self) -> bool:
        with socket.create_connection((self._host, self._port), self._timeout) as connection:
            peer = connection.getpeername()[0]
            return bool(peer == connection.getsockname()[0] or peer.startswith("127."))

    def local_address(self) -> str:
        """The address of the interface through which this host reaches the server."""
        with socket.create_connection((self._host, self._port), self._timeout) as connection:
            return str(connection.getsockname()[0])
