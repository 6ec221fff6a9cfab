"""A web server on the controller's loopback, with files and git repositories that a test writes."""

import subprocess
from textwrap import dedent

from gevent.pywsgi import WSGIServer


class Origin:
    def __init__(self, folder):
        self.folder = folder
        self._server = WSGIServer(("127.0.0.1", 0), self._answer, log=None)

    def __enter__(self):
        self._server.start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        return self

    def __exit__(self, *_):
        self._server.stop()

    def write(self, path, text):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(dedent(text).lstrip("\n"))
        return file

    def publish(self, name, tag, files):
        """Commit the files to a repository, and tag that. Gives its URL."""
        for path, text in files.items():
            self.write(f"{name}.git/{path}", text)
        git = ["git", "-C", self.folder / f"{name}.git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", tag], ["tag", tag]):
            subprocess.run([*git, *words], check=True)
        return f"{self.url}/{name}.git"

    def _answer(self, request, respond):
        path = request["PATH_INFO"]
        if ".git/" in path:
            given = {key: value for key, value in request.items() if isinstance(value, str)}
            given |= {"GIT_PROJECT_ROOT": str(self.folder), "GIT_HTTP_EXPORT_ALL": "1"}
            done = subprocess.run(
                ["git", "http-backend"], input=request["wsgi.input"].read(), env=given, capture_output=True
            )
            head, _, body = done.stdout.partition(b"\r\n\r\n")
            headers = dict(row.split(": ", 1) for row in head.decode().splitlines())
            respond(headers.pop("Status", "200 OK"), list(headers.items()))
            return [body]
        file = self.folder / path.lstrip("/")
        respond("200 OK" if file.is_file() else "404 Not Found", [])
        return [file.read_bytes() if file.is_file() else b""]
