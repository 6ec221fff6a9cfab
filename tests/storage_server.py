"""Runs on a node: serves a folder over HTTP, and refuses more than four readers. Usage: FOLDER PORT SECONDS

Each transfer takes so many seconds. `/counts` tells what it has seen since it was last asked. A file named `torn*`
breaks off the first time.
"""

import json
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

folder, port, seconds = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
turn, counts, reads, readers = threading.Lock(), Counter(), Counter(), set()


class Storage(BaseHTTPRequestHandler):
    def answer(self, status, data=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_HEAD(self):
        file = folder / unquote(self.path[1:])
        return self.answer(200, file.read_bytes()) if file.is_file() else self.answer(404)

    def do_GET(self):
        if self.path == "/counts":
            said = {"peak": 0, "refused": 0, **counts, "reads": reads.total()}
            counts.clear()
            reads.clear()
            return self.wfile.write(self.answer(200, json.dumps(said).encode()))
        with turn:
            if len(readers) == 4:
                counts["refused"] += 1
                return self.answer(503)
            readers.add(self)
            counts["peak"] = max(counts["peak"], len(readers))
            reads[self.path] += 1
        time.sleep(seconds)
        readers.remove(self)
        data = self.do_HEAD()
        return self.wfile.write(data[:-1] if self.path.startswith("/torn") and reads[self.path] == 1 else data)

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("", port), Storage).serve_forever()
