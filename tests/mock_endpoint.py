"""A mock of an OpenAI-compatible server, on the loopback address."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "sk-test-0123456789"


def create_completion(text, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


def respond_with_seed(body):
    """Rate a judge's request 6, and answer any other with words that depend on its seed."""
    if "Criterion" in body["messages"][0]["content"]:
        return create_completion("6")
    return create_completion(f"Topic{body['seed']} or topic{body['seed'] + 1}?")


class MockEndpoint(ThreadingHTTPServer):
    """Records the body of each request, and answers with the status and JSON from `respond`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.bodies, self.authorizations, self.respond = [], set(), respond_with_seed
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def handle_error(self, request, client_address):
        """Ignore the disconnection of a client after its timeout."""


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.authorizations.add(self.headers["Authorization"])
        status, payload = self.server.respond(body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(payload).encode())

    def log_message(self, *_):
        pass
