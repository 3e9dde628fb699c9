import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tunesmith.synthesis import endpoint


def by_rule(request):
    """A writer that needs no model. It invents an answer to "Why", and to what it has not read."""
    first, last = (request["messages"][n]["content"] for n in (0, -1))
    fields = dict(re.findall(r"^([\w ]+): (.*)", last, re.MULTILINE))
    opening = ["What", "Who", "Which", "When", "Where", "How", "Why"][request.get("seed", 0) % 7]
    if detail := re.search(r'whose answer is "(.*)"', last):
        topic = re.findall(r"[a-z]{4,}", fields["Fact"].replace(detail[1], ""))
        return f"{opening} was {fields['Subject']} {' '.join(topic[-1:])}?"
    if "Topic" in fields:
        return f"What are the {fields['Topic']} of {fields['Subject']}?"
    if "Reword" in fields:
        return f"{opening}, if you can, {fields['Reword'][0].lower()}{fields['Reword'][1:]}"
    if question := fields.get("Question"):
        words = re.findall(r"\b[a-z]{4,}", question)
        sentences = re.split(r"(?<=\.) ", last.partition("\n")[0].partition(": ")[2])
        known = [one for one in sentences if any(word in one for word in words)]
        return known[0].split()[-1] if known and not question.startswith("Why") else "Atlantis"
    return "Mozart, Bach, Chopin, Liszt, Haydn, and Verdi." if "List six" in first else "pets, hats"


class Handler(BaseHTTPRequestHandler):
    lock = threading.Lock()

    def do_GET(self):
        self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.lock:
            self.server.seen.append(
                request | {"key": self.headers["Authorization"], "path": self.path}
            )
            number = len(self.server.seen)
        if not self.server.mishap(self, number):
            choice = {"message": {"content": by_rule(request)}, "finish_reason": "stop"}
            self.send(200, {"choices": [choice]})

    def send(self, status, body, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)
        return True

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Its `mishap` may take a request over, to fail as real servers only seldom do."""
    monkeypatch.setattr(endpoint, "RETRIES", 2)
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.01)
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.models, server.seen, server.mishap = ["rule"], [], lambda *_: False
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
