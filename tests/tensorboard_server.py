"""A real TensorBoard server on loopback, asked as its web page asks it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class TensorBoard:
    """`with TensorBoard(logdir, fast=True) as board`. It starts in the background; the first request waits for it.

    Runs are named by their folder below `logdir`, such as `digits-0123456789ab/tensorboard`.
    """

    def __init__(self, logdir, fast):
        self.arguments = ["--logdir", str(logdir), f"--load_fast={str(fast).lower()}", "--reload_interval", "1"]
        self._url = None

    def __enter__(self):
        self._scratch = tempfile.TemporaryDirectory()
        self._output = Path(self._scratch.name, "output")
        command = [sys.executable, "-m", "tensorboard.main", "--host", "127.0.0.1", "--port", "0", *self.arguments]
        with self._output.open("w") as output:
            self._process = subprocess.Popen(
                [*command, "--samples_per_plugin", "scalars=1000000"],
                stdout=output,
                stderr=output,
                env=os.environ | {"TMPDIR": self._scratch.name},
                start_new_session=True,  # The fast server is a child of this one, and must end with it.
            )
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._scratch.cleanup()

    @property
    def url(self):
        deadline = time.monotonic() + 120
        while not self._url:
            output = self._output.read_text()
            if found := re.search(r"at (http://127\.0\.0\.1:\d+)/", output):
                self._url = found[1]
            else:
                assert self._process.poll() is None, output
                assert time.monotonic() < deadline, output
                time.sleep(0.05)
        return self._url

    def read(self, route, body=None, **query):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self.url}/data/{route}?{urllib.parse.urlencode(query)}", data, {"Content-Type": "text/plain"}
        )
        with _DIRECT.open(request, timeout=30) as response:
            return response.read()

    def get(self, route, body=None, **query):
        return json.loads(self.read(route, body, **query))

    def scalars(self, run, tag):
        """A curve as (step, value) pairs."""
        return [(step, value) for _, step, value in self.get("plugin/scalars/scalars", run=run, tag=tag)]

    def texts(self, run, tag):
        """The HTML that the page shows, for each entry."""
        return [entry["text"] for entry in self.get("plugin/text/text", run=run, tag=tag)]

    def images(self, run, tag):
        entries = self.get("plugin/images/images", run=run, tag=tag, sample=0)
        queries = (dict(urllib.parse.parse_qsl(entry["query"])) for entry in entries)
        return [self.read("plugin/images/individualImage", **query) for query in queries]

    def hparams(self):
        """The HParams table as {run: {column: value}}, metrics included, under the filters that the page sets."""
        columns = self.get("plugin/hparams/experiment", {"experimentName": ""}).get("hparamInfos", [])
        filters = [
            {"hparam": column["name"]}
            | ({"filterDiscrete": column["domainDiscrete"]} if "domainDiscrete" in column else {})
            for column in columns
        ]
        request = {"allowedStatuses": ["STATUS_UNKNOWN"], "colParams": filters, "sliceSize": 10_000}
        names = {column["name"] for column in columns}
        return {
            row["name"]: {name: value for name, value in row["hparams"].items() if name in names}
            | {metric["name"]["tag"]: metric["value"] for metric in row.get("metricValues", [])}
            for row in self.get("plugin/hparams/session_groups", request).get("sessionGroups", [])
        }

    def wait_for(self, ask, expected, seconds=60):
        """Call `ask` until it gives `expected`, since the server reads files in its own time."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                answer = ask()
            except urllib.error.HTTPError as error:
                answer = error
            if answer == expected:
                return
            assert time.monotonic() < deadline, f"TensorBoard gives {answer}, not {expected}"
            time.sleep(0.1)
