import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from shutil import copy2

from psycopg.types.json import Jsonb

from shared.ids import new_id
from shared.testing.deployment import clean_environment
from shared.testing.preloading import Forked, can_fork

ROOT = Path(__file__).parent.parent


def insert_event(deployment, subject, sequence, payload=None, kind="order.noted.v1", service="orders"):
    """As any writer in the service's database could."""
    event_id = new_id()
    statement = "INSERT INTO outbox_messages (id, type, subject, sequence, payload) VALUES (%s, %s, %s, %s, %s)"
    deployment.sql(service, statement, event_id, kind, subject, sequence, Jsonb(payload or {}))
    return str(event_id)


def problem(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    body = response.json()
    assert body["status"] == status
    assert body["type"].startswith("/problems/")
    return body


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def run(*command, cwd, env=None, check=True):
    environment = clean_environment() | (env or {})
    done = subprocess.run(command, cwd=cwd, env=environment, input="", capture_output=True, text=True, timeout=1200)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def orderflow(*arguments, cwd, env=None):
    if not can_fork(environment := clean_environment() | (env or {}), cwd):
        return run(sys.executable, "-m", "orderflow", *map(str, arguments), cwd=cwd, env=env, check=False)
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "stdout"), Path(folder, "stderr")
        child = Forked(["orderflow", *arguments], environment, cwd, *paths)
        return subprocess.CompletedProcess(arguments, child.wait(1200), *map(Path.read_text, paths))


def copy_repository(target):
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            copy2(ROOT / name, target / name)
    return target


@contextmanager
def web_server(answer):
    """Serves on loopback. `answer(headers, body)` returns the status, the body and then any (name, value) headers.

    `request-method` and `request-path` are among the request's headers.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.headers["request-method"], self.headers["request-path"] = self.command, self.path
            status, body, *headers = answer(self.headers, self.rfile.read(int(self.headers.get("content-length", 0))))
            with suppress(ConnectionError):  # The caller may have been killed meanwhile.
                self.send_response_only(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        # It looks for a shutdown at this interval, which is half a second by default.
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
