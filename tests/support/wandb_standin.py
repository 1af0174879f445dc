"""A loopback HTTP server that answers the W&B SDK, and `wandb sync`, and records what it is sent."""

import contextlib
import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

API_KEY = "0123456789abcdef0123456789abcdef01234567"


@dataclass
class Run:
    """Everything received for one run id."""

    fields: dict = field(default_factory=dict)
    lines: dict = field(default_factory=dict)  # of the history, by offset
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    exit_code: int | None = None

    @property
    def rows(self):
        return [self.lines[offset] for offset in sorted(self.lines)]

    @property
    def config(self):
        config = json.loads(self.fields.get("config") or "{}")
        return {name: item["value"] for name, item in config.items()}

    def series(self, name, axis="iteration"):
        return [(row[axis], row[name]) for row in self.rows if name in row]


class WandBStandIn:
    """Serves on a free port of 127.0.0.1; point WANDB_BASE_URL at `url`.

    `graphql_status` is the answer to every query. `stream_answers` are those to the next uploads of rows.
    `fail_once` names a query whose next answer is an error. Uploads of media get `upload_status`.
    During an `outage`, every answer is 503.
    """

    def __init__(self):
        self.runs, self.operations = {}, []
        self.stream_answers, self.graphql_status = [], 200
        self.fail_once = None
        self.outage, self.upload_status = False, 200
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler_for(self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, body):
        with self._lock:
            if self.outage:
                return 503, {}
            if path.startswith("/upload/") and "media" in path and self.upload_status != 200:
                return self.upload_status, {}
            if path == "/graphql":
                if self.graphql_status != 200:
                    return self.graphql_status, {"errors": [{"message": "refused"}]}
                request = json.loads(body)
                operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
                self.operations.append(operation)
                if operation == self.fail_once:
                    self.fail_once = None
                    return 200, {"errors": [{"message": "try again"}]}
                return 200, {"data": self._query(operation, request.get("variables") or {})}
            if path.endswith("/file_stream"):
                if self.stream_answers:
                    return self.stream_answers.pop(0), {}
                self._stream(self.runs[path.split("/")[-2]], json.loads(body))
                return 200, {}
            if path.startswith("/upload/"):
                _, _, name, file = path.split("/", 3)
                self.runs[name].files[unquote(file)] = body
                return 200, {}
            return 404, {}

    def _query(self, operation, given):
        if operation == "UpsertBucket":
            name = given.get("name") or given["id"]
            run = self.runs.setdefault(name, Run())
            run.fields |= {key: value for key, value in given.items() if value is not None}
            return {"upsertBucket": {"bucket": self._describe(name), "inserted": True}}
        if operation == "RunResumeStatus":
            return {
                "model": {"bucket": self._describe(given["name"]) if given["name"] in self.runs else None}
            }
        if operation == "RunSampledHistory":
            keys, rows = json.loads(given["specs"][0])["keys"], self.runs[given["name"]].rows
            found = [{key: row[key] for key in keys} for row in rows if row.keys() >= set(keys)]
            return {"project": {"run": {"sampledHistory": [found]}}}
        if operation == "Run":
            return {"project": {"run": self._describe(given["name"]) if given["name"] in self.runs else None}}
        if operation == "CreateRunFiles":
            files = [
                {"name": n, "uploadUrl": f"{self.url}/upload/{given['run']}/{n}"} for n in given["files"]
            ]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if operation == "CreateArtifact":  # a table's copy among the artifacts: as if the server had it
            artifact = {"id": "artifact", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
            return {"createArtifact": {"artifact": artifact}}
        if operation == "ArtifactType":
            return {"project": {"artifact": None}}
        if "Viewer" in operation or operation == "GetDefaultEntity":
            return {
                "viewer": {
                    "id": "me",
                    "entity": "me",
                    "username": "me",
                    "flags": "{}",
                    "teams": {"edges": []},
                }
            }
        return {}

    def _describe(self, name):
        run = self.runs[name]
        entity = {"id": "entity", "name": run.fields.get("entity", "me")}
        return {
            **{key: run.fields.get(key) for key in ("displayName", "config", "tags")},
            "id": name,
            "name": name,
            "project": {"id": "project", "name": run.fields.get("project"), "entity": entity},
            "state": "running" if run.exit_code is None else "finished",
            "historyLineCount": len(run.lines),
            "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
            "summaryMetrics": json.dumps(run.summary),
            "wandbConfig": '{"t": 1}',
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
        }

    def _stream(self, run, request):
        files = request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run.lines |= dict(enumerate(map(json.loads, history["content"]), history["offset"]))
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        run.exit_code = request.get("exitcode", run.exit_code)


def _handler_for(stand_in):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers.get("Content-Encoding") == "gzip":
                body = gzip.decompress(body)
            status, reply = stand_in.answer(urlsplit(self.path).path, body)
            data = json.dumps(reply).encode()
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

        do_GET = do_PUT = do_POST

        def log_message(self, format, *args):
            """Keep requests off stderr."""

    return Handler
