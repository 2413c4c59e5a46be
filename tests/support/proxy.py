"""A loopback proxy that records requests, injects faults and gives an emulator the guarantees it lacks."""

import contextlib
import email.parser
import http.client
import http.server
import json
import re
import select
import socket
import threading
import urllib.parse
from typing import NamedTuple

HOST = "127.0.0.1"
_HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding", "expect"}
_LONGEST_SILENCE = 60
_S3_CODES = {403: "AccessDenied", 409: "ConditionalRequestConflict", 500: "InternalError", 503: "SlowDown"}


class Request(NamedTuple):
    method: str
    path: str


class Reply(NamedTuple):
    status: int
    headers: list
    body: bytes


class Upstream:
    """A server on loopback. With `serial`, it is given one request at a time."""

    def __init__(self, port, serial=False):
        self.port = port
        self._turn = threading.RLock() if serial else contextlib.nullcontext()

    def send(self, method, path, headers=(), body=b""):
        with self._turn, contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=60)) as link:
            link.request(method, path, body or None, dict(headers))
            reply = link.getresponse()
            return Reply(reply.status, reply.getheaders(), reply.read())

    def refusal(self, status):
        code = _S3_CODES.get(status, "Injected")
        body = f"<?xml version='1.0'?><Error><Code>{code}</Code><Message>injected fault</Message></Error>"
        return Reply(status, [("Content-Type", "application/xml")], body.encode())


class GcsUpstream(Upstream):
    """Adds `ifGenerationMatch=0`: an upload fails with 412 if a live object has its name."""

    def __init__(self, port):
        super().__init__(port, serial=True)
        self._conditional_sessions = {}

    def send(self, method, path, headers=(), body=b""):
        with self._turn:
            target = self._must_be_absent(method, path, dict(headers), body)
            if target and super().send("GET", target).status == 200:
                return self.refusal(412)
            reply = super().send(method, path, headers, body)
            if target and (session := _query(dict(reply.headers).get("Location", "")).get("upload_id")):
                self._conditional_sessions[session] = target
        # The emulator names its own address as the place to go on with a resumable upload.
        host = dict(headers).get("Host", f"{HOST}:{self.port}")
        return reply._replace(
            headers=[
                (name, re.sub(r"//[^/]+", f"//{host}", value, count=1) if name == "Location" else value)
                for name, value in reply.headers
            ]
        )

    def _must_be_absent(self, method, path, headers, body):
        upload, query = re.match(r"/upload/storage/v1/b/([^/]+)/o", path), _query(path)
        if not upload or method not in ("POST", "PUT"):
            return None
        if "upload_id" in query:
            return self._conditional_sessions.get(query["upload_id"])
        if query.get("ifGenerationMatch") != "0":
            return None
        name = query.get("name") or _metadata(headers, body)["name"]
        return f"/storage/v1/b/{upload[1]}/o/{urllib.parse.quote(name, safe='')}"

    def refusal(self, status):
        message = "conditionNotMet" if status == 412 else "injected fault"
        body = json.dumps({"error": {"code": status, "message": message}})
        return Reply(status, [("Content-Type", "application/json")], body.encode())


def _query(url):
    return dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(url).query))


def _metadata(headers, body):
    if headers["Content-Type"].startswith("multipart/"):
        head = f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode()
        body = email.parser.BytesParser().parsebytes(head + body[:8192]).get_payload(0).get_payload()
    return json.loads(body)


class Proxy(http.server.ThreadingHTTPServer):
    """Serves inside a `with` block.

    `fault(method, path)` is asked about each request, from many threads. It returns None to let it through,
    an HTTP status to refuse it, "timeout" to stay silent, "lost_reply" to forward it and hang up, or
    "cut_reply" to hang up halfway through the reply's body. `rewrite(request, reply)` may change a reply.
    """

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__((HOST, 0), _Handler)
        self.upstream, self.url = upstream, f"http://{HOST}:{self.server_port}"
        self.reset()

    def reset(self):
        self.requests, self.bytes_sent, self.fault, self.rewrite = [], 0, None, None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # Tests kill clients at any moment.
            super().handle()

    def log_message(self, *arguments):
        pass

    def _serve(self):
        proxy, request, body = self.server, Request(self.command, self.path), self._body()
        requests, choose, rewrite = proxy.requests, proxy.fault, proxy.rewrite
        # gcsfs abandons a listing beside each look-up, which could otherwise count after a later `reset`.
        if request.method == "GET" and self._has_left():
            return self._hang_up()
        requests.append(request)
        fault = choose and choose(*request)
        if fault == "timeout":
            select.select([self.connection], [], [], _LONGEST_SILENCE)
            return self._hang_up()
        if isinstance(fault, int):
            return self._reply(proxy.upstream.refusal(fault))
        headers = [item for item in self.headers.items() if item[0].lower() not in _HOP_HEADERS]
        reply = proxy.upstream.send(*request, headers, body)
        if fault == "lost_reply":
            return self._hang_up()
        return self._reply(rewrite(request, reply) if rewrite else reply, cut=fault == "cut_reply")

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = _serve

    def _has_left(self):
        with contextlib.suppress(BlockingIOError):
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        return False

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self._exactly(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self._exactly(int(self.rfile.readline().strip() or b"0", 16) + 2)[:-2])
        return b"".join(chunks)

    def _exactly(self, count):
        data = self.rfile.read(count)
        if len(data) < count:
            raise ConnectionError("the client left in mid-request")
        return data

    def _reply(self, reply, cut=False):
        self.send_response_only(reply.status)
        dropped = _HOP_HEADERS if self.command == "HEAD" else _HOP_HEADERS | {"content-length"}
        for name, value in reply.headers:
            if name.lower() not in dropped:
                self.send_header(name, value)
        body = b"" if self.command == "HEAD" else reply.body
        if self.command != "HEAD":
            self.send_header("Content-Length", len(body))
        self.end_headers()
        self.server.bytes_sent += len(body)
        self.wfile.write(body[: len(body) // 2] if cut else body)
        if cut:
            self._hang_up()

    def _hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)
