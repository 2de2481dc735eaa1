"""An OpenAI-compatible endpoint on loopback, which answers as a test tells it to."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def chunk(finish=None, logprob=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    if logprob is not None:
        choice["logprobs"] = {"content": [{"token": "x", "logprob": logprob, "top_logprobs": []}]}
    return {"choices": [choice]}


def saying(text, logprob=None):
    usage = {"prompt_tokens": 10, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}
    return [chunk(content=text, logprob=logprob), chunk("stop"), {"choices": [], "usage": usage}]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        # It may outlast its test, and must then leave nothing in the next one's lists.
        script, requests, ended = self.server.script, self.server.requests, self.server.ended
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        requests.append((self.path, self.headers, body))
        answer = script(body)
        with contextlib.suppress(ConnectionError):
            if isinstance(answer, tuple):
                self._begin(answer[0], "application/json", Location="/elsewhere")
                self.wfile.write(json.dumps(answer[1]).encode())
            elif answer is None:
                self.rfile.read(1)  # until the other end hangs up
            else:
                self._begin(200, "text/event-stream", **{"Set-Cookie": "who=first"})
                for each in answer:
                    self.wfile.write(
                        each if isinstance(each, bytes) else b"data: %b\n\n" % json.dumps(each).encode()
                    )
                self.wfile.write(b"data: [DONE]\n\n")
        ended.append(body)

    def _begin(self, status, content_type, **headers):
        self.send_response(status)
        for name, value in ({"Content-Type": content_type} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class ScriptedUpstream(ThreadingHTTPServer):
    """`script(body)` gives chunks, or a status with its JSON, or None to say nothing."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.play(lambda body: saying("Hello"))

    def play(self, script):
        self.script, self.requests, self.ended = script, [], []

    @property
    def bodies(self):
        return [body for *_, body in self.requests]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
