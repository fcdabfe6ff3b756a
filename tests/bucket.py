"""A Cloud Storage bucket on loopback: as much of the JSON API as gcsfs and tensorstore use.

As in a real one, names are flat, so a folder exists only while it holds something. An object
appears whole when its upload ends, and each write gives it a new generation.
"""

import contextlib
import itertools
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

NAME = "mock-bucket"
FORBIDDEN = "forbidden-bucket"  # One that belongs to somebody else.

_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]+))?(/.+)?")


class Blob(NamedTuple):
    content: bytes
    generation: int  # Microseconds since 1970.


class Bucket:
    """The objects, which a test may read and change behind the clients' backs."""

    def __init__(self):
        self.address = ""
        self.unknown = []  # Requests that this fake does not know, such as one for credentials.
        self._blobs, self._uploads = {}, {}
        self._lock = threading.RLock()
        self._numbers = itertools.count(time.time_ns() // 1000)

    def __getitem__(self, name):
        return self._blobs[name].content

    def __setitem__(self, name, content):
        with self._lock:
            self._blobs[name] = Blob(bytes(content), next(self._numbers))

    def __delitem__(self, name):
        with self._lock:
            del self._blobs[name]

    def names(self, prefix=""):
        """What follows `prefix` in each name that begins with it."""
        with self._lock:
            return sorted(n.removeprefix(prefix) for n in self._blobs if n.startswith(prefix))

    def environment(self, home):
        """Points each client here, and keeps it from seeking credentials or a metadata server.

        It chooses no client: they are those that the `gcs` extra gives a user.
        """
        url = f"http://{self.address}"
        return {
            "HOME": str(home),
            "no_proxy": "*",
            # gcsfs. At a plain http address it takes the bucket for a flat one, and uses no gRPC.
            "STORAGE_EMULATOR_HOST": url,
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_NO_TELEMETRY": "1",
            # tensorstore.
            "TENSORSTORE_GCS_HTTP_URL": url,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            # orbax would ask Google for the bucket's kind, but stops at this missing file.
            "GOOGLE_APPLICATION_CREDENTIALS": str(home / "no-credentials.json"),
            "CLOUDSDK_CONFIG": str(home),
            "NO_GCE_CHECK": "true",
            **{f"GCE_METADATA_{part}": self.address for part in ("HOST", "ROOT", "IP")},
        }

    def answer(self, method, target, headers, body):
        """The status, the headers, and a body of bytes or of JSON."""
        url = urlsplit(target)
        query, route = dict(parse_qsl(url.query)), _ROUTE.fullmatch(url.path)
        with self._lock:
            if route and route[1] != NAME:
                return _error(403 if route[1] == FORBIDDEN else 404)
            match method, route and route.groups()[1:]:
                case "GET", (None, None, None):
                    return 200, {}, {"kind": "storage#bucket", "name": NAME}
                case "GET", ("/o", None, None):
                    return 200, {}, self._list(query)
                case "POST", ("/o", None, None) if query.get("uploadType") == "media":
                    return self._write(query["name"], query, body)
                case "POST", ("/o", None, None) if query.get("uploadType") == "resumable":
                    return self._upload(query, headers, body)
                case "GET", ("/o", name, None):
                    return self._read(unquote(name), query, headers)
                case "DELETE", ("/o", str(name), None):
                    return self._delete(unquote(name), query)
                case "POST", ("/o", name, str(verb)) if verb.startswith("/moveTo/o/"):
                    return self._move(unquote(name), unquote(verb.removeprefix("/moveTo/o/")))
            self.unknown.append(f"{method} {target}")
            return _error(400)

    def _list(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for rest in self.names(prefix):
            if query.get("delimiter") and "/" in rest:
                folders.add(prefix + rest.partition("/")[0] + "/")
            else:
                items.append(self._describe(prefix + rest))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def _read(self, name, query, headers):
        if refusal := self._refusal(name, query):
            return refusal
        if query.get("alt") != "media":
            return 200, {}, self._describe(name)
        content, generation = self._blobs[name]
        reply = {"x-goog-generation": generation}
        if "Range" not in headers:
            return 200, reply, content
        first, last = headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(content) - int(last), 0)
        if not (part := content[start : int(last) + 1 if first and last else None]):
            return _error(416, "Request range not satisfiable")
        reply["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return 206, reply, part

    def _upload(self, query, headers, body):
        if "upload_id" not in query:
            number = str(next(self._numbers))
            self._uploads[number] = query, bytearray()
            path = f"/upload/storage/v1/b/{NAME}/o?uploadType=resumable&upload_id={number}"
            return 200, {"Location": f"http://{self.address}{path}"}, b""
        first, content = self._uploads[query["upload_id"]]
        content += body
        if headers["Content-Range"].endswith("/*"):
            return 308, {"Range": f"bytes=0-{len(content) - 1}"}, b""
        del self._uploads[query["upload_id"]]
        return self._write(first["name"], first, content)

    def _write(self, name, query, content):
        if refusal := self._refusal(name, query, must_exist=False):
            return refusal
        self[name] = content
        return 200, {}, self._describe(name)

    def _delete(self, name, query):
        if refusal := self._refusal(name, query):
            return refusal
        del self[name]
        return 204, {}, b""

    def _move(self, name, target):
        return self._refusal(name, {}) or self._write(target, {}, self._blobs.pop(name).content)

    def _refusal(self, name, query, must_exist=True):
        generation = str(self._blobs[name].generation) if name in self._blobs else "0"
        if must_exist and (generation == "0" or query.get("generation", generation) != generation):
            return _error(404, f"No such object: {NAME}/{name}")
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412)
        if query.get("ifGenerationNotMatch") == generation:
            return 304, {}, b""
        return None

    def _describe(self, name):
        content, generation = self._blobs[name]
        moment = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(generation // 10**6))
        return {
            "kind": "storage#object",
            "bucket": NAME,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "updated": moment,
        }


@contextlib.contextmanager
def serve():
    """An empty `Bucket` that answers on a free port of 127.0.0.1."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.bucket = Bucket()
        server.bucket.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.bucket
        finally:
            server.shutdown()


def _error(status, message="Refused"):
    return status, {}, {"error": {"code": status, "message": message}}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self):
        """Without HTTPServer's look-up of its own host name."""
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # gcsfs drops the slower of two requests.
            super().handle()

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, reply = self.server.bucket.answer(
            self.command, self.path, self.headers, body
        )
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass
