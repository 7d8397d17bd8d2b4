"""moto's S3 on loopback, with faults that a test chooses request by request."""

import logging
import threading
from typing import NamedTuple

SECRET = "dummy-secret-key"


class Request(NamedTuple):
    method: str
    key: str
    size: int


def refusal(status, code, message=""):
    return status, f'<?xml version="1.0"?>\n<Error><Code>{code}</Code><Message>{message}</Message></Error>'


DOWN = refusal("503 Service Unavailable", "SlowDown")
ANSWER_LOST = "carried out, but answered with an error"
UNCONDITIONAL = "carried out whatever its condition"


class FaultyS3:
    """`fault(request)` may return None, `ANSWER_LOST`, `UNCONDITIONAL`, or a status and a body to answer with."""

    def __enter__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.fault, self.requests, self.prefix, self._mutex = None, [], "", threading.Lock()
        self._app, self._backend = create_backend_app("s3"), s3_backends["123456789012"]["aws"]
        self._backend.create_bucket("bucket", "us-east-1")
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.port}",
            "AWS_ACCESS_KEY_ID": "dummy-key-id",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
        }
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    @property
    def url(self):
        return f"s3://bucket/{self.prefix}"

    def objects(self):
        with self._mutex:
            stored = self._backend.get_bucket("bucket").keys
            return {key: stored[key].value for key in stored if key.startswith(f"{self.prefix}/")}

    def put(self, key, content):
        with self._mutex:
            self._backend.put_object("bucket", key, content)

    def delete(self, key):
        with self._mutex:
            self._backend.delete_object("bucket", key)

    def _answer(self, environ, start_response):
        from werkzeug.wrappers import Response

        key = environ["PATH_INFO"].removeprefix("/bucket").lstrip("/")
        self.requests.append(
            request := Request(environ["REQUEST_METHOD"], key, int(environ.get("CONTENT_LENGTH") or 0))
        )
        fault = self.fault and self.fault(request)
        if fault == UNCONDITIONAL:
            environ = {name: value for name, value in environ.items() if not name.startswith("HTTP_IF_")}
        if fault in (None, UNCONDITIONAL, ANSWER_LOST):
            with self._mutex:  # moto checks a condition and writes in two steps.
                response = Response.from_app(self._app, environ, buffered=True)
        if fault not in (None, UNCONDITIONAL):
            status, body = DOWN if fault == ANSWER_LOST else fault
            response = Response(body, status)
        return response(environ, start_response)
