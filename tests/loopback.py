"""An HTTP server on the loopback interface, with outages on cue."""

import http.server
import re
import threading
from contextlib import contextmanager, suppress


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.requests.append(path)
        content = server.files.get(path)
        status, headers = (404, server.missing_headers) if content is None else (200, {"ETag": f'"{hash(content):x}"'})
        if server.failures:
            server.failures -= 1
            status, content, headers = server.failure_status, None, {}
        if content and server.has_ranges and (asked := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            status, content = 206, content[int(asked[1]) : int(asked[2]) + 1]
        for prefix, more in server.headers_under.items():
            headers = headers | more if path.startswith(prefix) else headers
        self.send_response(status)
        for name, value in (headers | server.headers | {"Content-Length": len(content or b"")}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client may read only the beginning
                self.wfile.write(content or b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    """Set the server's `files` by path. Its next `failures` requests get `failure_status`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.files, server.requests = f"http://127.0.0.1:{server.server_port}", {}, []
        server.failures, server.failure_status, server.has_ranges = 0, 503, True
        server.headers, server.missing_headers, server.headers_under = {}, {}, {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
