import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.journal.jobs import fit
from tests.support.processes import run_python
from tests.support.tracking import delivery_of, printed_command, run_command, wait_until
from trainhooks import ConfigError, Hooks
from trainhooks.plugins.notify import Notify

pytestmark = pytest.mark.slow


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_refused = self.path in server.refused
            if not is_refused:
                server.heard.append({**message, "path": self.path})
            self.send_response(500 if is_refused else 200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.refused, server.url = [], set(), f"json://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


KILLED = """
import os, signal
from tests.journal.jobs import fit
from tests.support.tracking import helpers_of

def loss(iteration):
    if iteration == 4:
        helpers_of()[0].terminate()  # as a scheduler does first, to every process
        os.kill(os.getpid(), signal.SIGKILL)
    return 1 / iteration

fit(9, loss=loss, plugins=["notify"], name="base")
"""


def test_a_webhook_hears_of_a_killed_run(webhook):
    run_python("-c", KILLED, status=-signal.SIGKILL, env={**os.environ, "APPRISE_URLS": webhook.url})
    (message,) = wait_until(lambda: webhook.heard)
    assert (message["title"], message["type"]) == ("base: fit interrupted", "warning")
    assert all(part in message["message"] for part in ("iteration 3,", "killed", "train/loss = 0.333333"))


def test_each_url_gets_the_error_once_and_no_url_is_shown_or_stored(webhook, caplog, capfd):
    webhook.refused.add("/swordfish")
    notify = Notify([f"{webhook.url}/open", f"{webhook.url}/swordfish"], deadline=10)
    fit(2, crash=True, plugins=[notify])
    (message,) = webhook.heard
    assert (message["path"], message["type"]) == ("/open", "failure")
    assert "MemoryError" in message["message"]
    assert "did not reach URL 2" in caplog.text
    assert (
        "swordfish"
        not in f"{caplog.text}{capfd.readouterr()}{delivery_of(notify.path)}{notify.path.read_text()}"
    )

    webhook.refused.clear()
    run_command(printed_command(caplog), env={**os.environ, "APPRISE_URLS": f"{webhook.url}/swordfish"})
    assert [message["path"] for message in webhook.heard] == ["/open", "/swordfish"]


def test_a_message_fits_its_service_and_mentions_nobody(webhook):
    port = webhook.server_port
    hooks = Hooks([Notify([f"mmost://127.0.0.1:{port}/hook"])], name="@here")  # which takes 4,000 characters
    with pytest.raises(ValueError), hooks.loop() as loop:
        loop.log_metrics({"recall@5": 1} | {f"{number}" * 500: 1 for number in range(19)})
        raise ValueError("in the text: @everyone <!channel> <@123> <at>me</at>")
    (message,) = webhook.heard
    assert 3_000 < len(message["text"]) <= 4_000
    assert all(part in message["text"] for part in ("ValueError", "everyone", "recall@5"))
    assert not any(part in message["text"] for part in ("@here", "@everyone", "<!", "<@1", "<at"))


def test_a_wrong_url_fails_the_start_without_being_shown(monkeypatch):
    monkeypatch.setattr("trainhooks.plugins.notify.START_SECONDS", 60)
    with pytest.raises(ConfigError, match="cannot use URL 1") as caught:
        fit(1, plugins=[Notify("nosuch://swordfish")])
    assert "swordfish" not in str(caught.value)
    monkeypatch.delenv("APPRISE_URLS", raising=False)
    with pytest.raises(ConfigError, match="APPRISE_URLS"):
        Notify()
