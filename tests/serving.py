"""A real `streammetrics serve` process on a free loopback port, and a webhook for it."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx

from tests.servers import wait_until

ROOT = Path(__file__).parents[1]


def json_lines(events):
    return "".join(f"{json.dumps(event)}\n" for event in events).encode()


class Server:
    """`client` is an httpx client for it, which sends the token if there is one."""

    def __init__(self, folder, arguments, token=None, environment=None, stdin=subprocess.DEVNULL):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._log = folder / f"serve-{time.time_ns()}.log"
        variables = {k: v for k, v in os.environ.items() if not k.startswith("STREAMMETRICS_")}
        variables |= {"PYTHONPATH": str(ROOT), **(environment or {})}
        variables |= {"STREAMMETRICS_TOKEN": token} if token else {}
        arguments = [str(argument) for argument in arguments]
        arguments += [] if "--port" in arguments else ["--port", "0"]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "streammetrics", *arguments],
                cwd=folder,
                env=variables,
                stdin=stdin,
                stdout=log,
                stderr=log,
            )
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.client = httpx.Client(headers=headers, timeout=120, trust_env=False)

    @property
    def log(self):
        """All that it has printed."""
        return self._log.read_text()

    def wait_until_listening(self):
        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"http://127\.0\.0\.1:(\d+)", self.log)

        found = wait_until(address, 180)
        self.url, self.port = found[0], int(found[1])
        self.client.base_url = self.url

    def get(self, path, **query):
        """The JSON of a request that must succeed."""
        response = self.client.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def post(self, events, **query):
        """Post dicts, which must be accepted, and return the receipt."""
        response = self.client.post("/api/events", content=json_lines(events), params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def stop(self, how=signal.SIGTERM):
        """Signal it, if it is still running, and return its exit code."""
        self.client.close()
        self.process.send_signal(how)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()


@contextmanager
def serving(folder, *flags, command="serve", **options):
    """Run in `folder`, where the state is kept too: serve there again to restart."""
    server = Server(folder, [command, *flags], **options)
    try:
        server.wait_until_listening()
        yield server
    finally:
        server.stop()


@contextmanager
def receiving(*statuses, retry_after=0, body=b""):
    """A webhook's receiver, which answers with these statuses and then with its `status`."""
    answers = iter(statuses)
    receiver = SimpleNamespace(accepted=[], attempts=0, status=200)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posted = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = next(answers, receiver.status)
            receiver.accepted += [posted] * (status == 200)
            receiver.attempts += 1
            self.send_response(status)
            self.send_header("Location", "/moved")
            self.send_header("Retry-After", str(retry_after))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield receiver
        finally:
            server.shutdown()
