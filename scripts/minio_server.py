"""A real S3 server on loopback, for the mirror's crash test and benchmark. It needs MinIO's `minio` on the PATH."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

BUCKET = "s3://bucket"


@contextlib.contextmanager
def minio(folder: Path, latency: float = 0) -> Iterator[None]:
    """Point this process's AWS_* variables at an empty bucket. `latency` is added to each round trip, in seconds."""
    if not shutil.which("minio"):
        sys.exit("This needs MinIO's server, `minio`, on the PATH. conda-forge has it as minio-server.")
    (folder / "bucket").mkdir(parents=True)
    port, key, secret = _free_port(), "dummy-key", "dummy-secret"
    settings = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", folder / ".certs", folder]
    with contextlib.ExitStack() as stack:

        def start(command: list[object], port: int) -> None:
            process = subprocess.Popen(list(map(str, command)), env=os.environ | settings, stdout=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                    return opener.open(f"http://127.0.0.1:{port}/minio/health/cluster").close()
                time.sleep(0.1)
            sys.exit(f"{command[0]} ended with status {process.returncode}.")

        start(command, port)
        if latency:
            target, port = port, _free_port()
            start([sys.executable, __file__, port, target, latency / 2], port)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ |= {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret, "AWS_REGION": "us-east-1"}
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        yield


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


async def _relay(port: int, target: int, delay: float) -> None:
    """Pass every byte on, in both directions, `delay` seconds after it came."""

    async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(2**20):
                loop.call_later(delay, writer.write, data)
        loop.call_later(delay, writer.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_relay(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
