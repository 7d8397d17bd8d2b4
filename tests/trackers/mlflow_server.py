"""A real MLflow server on loopback, with a SQLite store. It can go down and come back without a slow second start."""

import os
import subprocess
import sys
import threading
from pathlib import Path

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


class MLflowServer:
    def __init__(self, folder):
        store = {
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/mlflow.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(Path(folder, "artifacts")),
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        }
        self.artifacts = Path(folder, "artifacts")
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            cwd=folder,
            env=os.environ | NO_TELEMETRY | store,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.url = f"http://127.0.0.1:{self.switch()}"

    def switch(self):
        """Start to serve, or stop. Returns the port."""
        print(file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())

    def close(self):
        self._process.kill()
        self._process.communicate()


def main():
    from mlflow.server import app
    from werkzeug.serving import make_server

    output, sys.stdout = sys.stdout, sys.stderr
    app.test_client().get("/api/2.0/mlflow/experiments/get?experiment_id=0")  # This makes the database.
    port = 0
    while sys.stdin.readline():
        server = make_server("127.0.0.1", port, app, threaded=True)
        (thread := threading.Thread(target=server.serve_forever, daemon=True)).start()
        print(port := server.port, file=output, flush=True)
        sys.stdin.readline()
        server.shutdown()
        thread.join()
        print(port, file=output, flush=True)


if __name__ == "__main__":
    main()
