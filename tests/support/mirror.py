"""A hub mirror that serves the files of local folders, and cannot list them."""

import hashlib
import http.server
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit


class Files(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = urlsplit(self.path).path.lstrip("/").partition("/resolve/")
        name, folder = rest.partition("/")[2], self.server.repositories.get(repository)
        self.server.asked.append(name)
        body = (folder / name).read_bytes() if folder and (folder / name).is_file() else b""
        self.send_response(
            self.server.statuses.get(name, 200 if body else self.server.absent_status)
        )
        self.send_header("Content-Length", len(body))
        if body:
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextmanager
def open_mirror():
    """The server's `repositories` maps names to folders, and its `statuses` overrule answers."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.repositories, server.statuses, server.asked, server.absent_status = {}, {}, [], 404
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
