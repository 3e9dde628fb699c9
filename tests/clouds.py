"""Stand-ins for S3, Google Cloud Storage and the Hub, each a real server on loopback."""

import base64
import json
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.servers import free_port, running, session

QUIET = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "FSSPEC_GS": '{"token": "anon"}',
    "FSSPEC_GCS": '{"token": "anon"}',
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


@contextmanager
def s3():
    url = f"http://127.0.0.1:{(port := free_port())}"
    with running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], url):
        session().put(f"{url}/bucket").raise_for_status()
        yield {"AWS_ENDPOINT_URL": url}


@contextmanager
def gcs(folder):
    url = f"http://127.0.0.1:{(port := free_port())}"
    where = ["--host", "127.0.0.1", "--port", str(port), "--default-bucket", "bucket"]
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", *where, "--in-memory"]
    with running(command, url, cwd=folder):
        yield {"STORAGE_EMULATOR_HOST": url}


class Hub(BaseHTTPRequestHandler):
    """The part of the Hub's protocol that an upload uses. Every file travels in the commit."""

    def do_GET(self):
        repos, path = self.server.repos, self.path.partition("?")[0]
        if found := re.fullmatch(r"/api/models/(\w+/[\w.-]+)(/tree/main)?", path):
            if (repo := repos.get(found[1])) is None:
                return self.reply({"error": "no such repository"}, 404, "RepoNotFound")
            files = [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in repo["files"]]
            return self.reply(files if found[2] else {"id": found[1], "private": repo["private"]})
        name, _, file = path[1:].partition("/resolve/main/")
        return self.reply(repos[name]["files"][file])

    do_HEAD = do_GET  # noqa: N815

    def do_POST(self):
        body, repos = self.rfile.read(int(self.headers["Content-Length"])), self.server.repos
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != "Bearer hf_writes":
            return self.reply({"error": "this token may not write"}, 403)
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private", asked.get("visibility") == "private")
            status = 409 if name in repos else 200
            repos.setdefault(name, {"private": private, "files": {".gitattributes": b""}})
            return self.reply({"url": f"{self.server.url}/{name}"}, status)
        name, verb = re.match(r"/api/models/(.+)/(preupload|commit)/main", self.path).groups()
        if verb == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [file | mode for file in json.loads(body)["files"]]})
        for change in map(json.loads, body.splitlines()):
            files, value = repos[name]["files"], change["value"]
            if change["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif change["key"] == "deletedFile":
                del files[value["path"]]
        url = f"{self.server.url}/{name}/commit/{'1' * 40}"
        return self.reply({"commitUrl": url, "commitOid": "1" * 40})

    def reply(self, value, status=200, code=""):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Error-Code": code, "X-Repo-Commit": "1" * 40}
        for name, header in (headers | {"ETag": f'"{abs(hash(body))}"'}).items():
            self.send_header(name, header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
