"""Save to a real S3 server on loopback, through a proxy that cuts and refuses requests.

The server is SeaweedFS, whose program `weed` is the argument.
"""

import contextlib
import http.client
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import s3fs
from safetensors.torch import load_file
from torch.testing import assert_close

from zpp_train import full_state_dict, resume, save

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "testing"), str(ROOT / "packages" / "zpp-train" / "tests")]
import ranks  # noqa: E402
from test_disks import EXACTLY, job, run_the_command, step, zpp  # noqa: E402

HOST, KEY, SECRET = "127.0.0.1", "dummy-key", "dummy-secret"
PARTS = "master", "volume", "filer", "s3"
DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Proxy(ThreadingHTTPServer):
    """It applies its fault to the requests whose method, path and range match a pattern."""

    def __init__(self, upstream: int) -> None:
        super().__init__((HOST, 0), Handler)
        self.upstream, self.requests = upstream, []
        self._fault, self._pattern, self._left = None, "", 0

    def fault_for(self, request: str) -> str | None:
        self.requests.append(request)
        if self._left > 0 and re.search(self._pattern, request):
            self._left -= 1
            return self._fault
        return None

    @contextlib.contextmanager
    def failing(self, fault: str, pattern: str, times: int = 10**6) -> Iterator[None]:
        self._fault, self._pattern, self._left = fault, pattern, times
        yield
        assert self._left < times, f"no request matched {pattern}"
        self._left = 0

    def handle_error(self, *_: object) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # The ranks end with open connections.
            super().handle_error(*_)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self) -> None:
        fault = self.server.fault_for(f"{self.command} {self.path} {self.headers['Range']}")
        size = int(self.headers.get("Content-Length", 0))
        if fault == "cut" and size:
            self.rfile.read(size // 2)
            self.close_connection = True
            return
        body = self.rfile.read(size)
        status, headers, data = 403, [("Content-Length", str(len(DENIED)))], DENIED
        if fault != "refuse":
            with contextlib.closing(http.client.HTTPConnection(HOST, self.server.upstream)) as link:
                theirs = {name: value for name, value in self.headers.items() if name != "Expect"}
                link.request(self.command, self.path, body, theirs)
                reply = link.getresponse()
                status, headers, data = reply.status, reply.getheaders(), reply.read()
        headers = {name: value for name, value in headers if name != "Transfer-Encoding"}
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)
        self.close_connection = fault == "cut"

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward


@contextlib.contextmanager
def server(program: str, folder: Path) -> Iterator[int]:
    """Yields its S3 port."""
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = {"dir": folder, "ip": HOST, "ip.bind": HOST, "master.telemetry": "false"}
    options |= {"s3": "true", "s3.config": folder / "s3.json", "s3.port.iceberg": 0}
    options |= {"master.volumeSizeLimitMB": 256, "volume.max": 32, "volume.minFreeSpace": "1GiB"}
    options |= {f"{part}.localSocket": folder / f"{part}.sock" for part in ("filer", "s3")}
    # Below the ports of outgoing connections, which the server's own parts make as they start.
    ports = (port for port in range(random.randrange(20_000, 30_000), 32_000) if is_free(port))
    for part in PARTS:
        options |= {f"{part}.port": next(ports), f"{part}.port.grpc": next(ports)}
    command = [program, "server", *(f"-{name}={value}" for name, value in options.items())]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while not is_listening(options["s3.port"]):
                is_starting = process.poll() is None and time.monotonic() < deadline
                assert is_starting, (folder / "log").read_text()
                time.sleep(0.2)
            yield options["s3.port"]
        finally:
            process.kill()
            for part in PARTS:  # No option moves these.
                name = f"seaweedfs-{part}-grpc-{options[f'{part}.port.grpc']}.sock"
                Path("/tmp", name).unlink(missing_ok=True)


def is_free(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_server((HOST, port)):
        return True
    return False


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


def point_clients_at(port: int) -> None:
    """Nothing of the user's own AWS settings is used, and no other host is asked."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET, AWS_MAX_ATTEMPTS="1")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    os.environ.update(AWS_ENDPOINT_URL=f"http://{HOST}:{port}", AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_PROXY=HOST, no_proxy=HOST)
    os.environ.update(HF_HUB_OFFLINE="1")  # The ranks import what the tests use, if it is there.


def go_on(url: str, first: int, stop: int, width: int = 64) -> dict:
    pair = job(width)
    assert (resume(url, *pair) or {"step": 0})["step"] == first
    for done in range(first + 1, stop + 1):
        step(*pair)
        saved = save(url, *pair, extra={"step": done}, keep=2, background=done % 2 == 0)
        assert saved.result() == f"{url}/zpp-{done:06}"
    return full_state_dict(*pair)


def fail(call: Callable, url: str, message: str) -> None:
    step(*(pair := job()))
    before = full_state_dict(*pair)
    with pytest.raises(OSError, match=message):
        call(url, *pair)
    assert_close(full_state_dict(*pair), before, **EXACTLY)


def check(proxy: Proxy, folder: Path) -> Iterator[str]:
    """Yields what it has shown."""
    store, url = s3fs.S3FileSystem(use_listings_cache=False), "s3://bucket/run"
    store.mkdir("bucket")

    def objects() -> set[str]:
        return {name.removeprefix("bucket/run/") for name in store.find(url)}

    expected = ranks.run(2, 1, go_on, "s3://bucket/unbroken", 0, 4)[0]
    ranks.run(2, 1, go_on, url, 0, 3)
    assert_close(ranks.run(2, 1, go_on, url, 3, 4)[0], expected, **EXACTLY)
    kept = objects()
    assert {name.partition("/")[0] for name in kept} == {"zpp-000003", "zpp-000004"}
    yield "A run resumes to the bits of an unbroken one, and keeps two checkpoints"

    for fault, name in (("refuse", "rank-00001"), ("refuse", "manifest"), ("cut", "rank-00001")):
        with proxy.failing(fault, f"PUT .*/{name}"):
            ranks.run(2, 1, fail, save, url, f"cannot write {url}/zpp-000005/{name}")
        assert objects() == kept
    yield "A refused or cut upload raises on all ranks, and leaves the store as it was"

    with proxy.failing("refuse", "PUT .*/manifest|DELETE|POST .*delete"):
        ranks.run(2, 1, fail, save, url, "cannot (write|delete)")
    yield "So does a store that also refuses to delete"

    # The second pattern spares the verification and the header, which start at 0 and at 8.
    for pattern in (r"GET .*000004/rank-00001", r"GET .*000004/rank-00001.* bytes=\d{3}"):
        with proxy.failing("cut", pattern):
            ranks.run(2, 1, fail, resume, url, f"cannot read {url}/zpp-000004/rank-00001")
    with proxy.failing("refuse", "GET .*list-type"):
        ranks.run(2, 1, fail, resume, url, f"cannot list {url}")
    yield "A cut download or a refused listing raises, changes nothing, and is not taken for damage"

    with proxy.failing("cut", r"GET .*000004/rank-00001", times=1):
        assert_close(ranks.run(1, 2, go_on, url, 4, 4)[0], expected, **EXACTLY)
    yield "A download that is cut once is repeated"

    store.pipe({f"{url}/note-{number}": b"x" for number in range(1100)}, batch_size=8)
    proxy.requests.clear()
    expected = ranks.run(2, 1, go_on, url, 4, 5)[0]
    assert any("continuation-token" in request for request in proxy.requests)
    assert {name.partition("/")[0] for name in objects() if "zpp" in name} == {
        "zpp-000004",
        "zpp-000005",
    }
    status, output = zpp("inspect", url)
    assert (status, output.count("verified")) == (0, 2), output
    assert zpp("export", url, folder / "export")[0] == 0
    assert_close(load_file(folder / "export" / "model.safetensors"), expected, **EXACTLY)
    yield "Checkpoints on a listing's second page are resumed, pruned, inspected and exported"

    store.pipe(name := f"{url}/zpp-000005/rank-00001.safetensors", store.cat(name)[:-1])
    ranks.run(2, 1, go_on, url, 4, 4)
    assert re.search("rank-00001.safetensors has .* node 1 saved it", zpp("inspect", url)[1])
    yield "A damaged object is named, and the checkpoint before it is resumed"

    proxy.requests.clear()
    expected = ranks.run(2, 1, go_on, "s3://bucket/large", 0, 1, 4096)[0]
    assert any("partNumber=2" in request for request in proxy.requests)
    assert_close(ranks.run(2, 1, go_on, "s3://bucket/large", 1, 1, 4096)[0], expected, **EXACTLY)
    yield f"A checkpoint of {store.du('bucket/large'):,} bytes goes up in parts, and comes back"

    ranks.run(2, 1, run_the_command, ["s3://bucket/command"], "--steps=1")
    output = ranks.run(1, 1, run_the_command, ["s3://bucket/command"], "--steps=2")[0]
    assert "Resumed at step 1" in output
    assert store.size("bucket/command/model.safetensors") > 0
    yield "zpp train --output resumes from a URL, and exports to it"


def main(program: str) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        server(program, Path(folder)) as port,
        Proxy(port) as proxy,
        ranks.reused(),
    ):
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        point_clients_at(proxy.server_port)
        for shown in check(proxy, Path(folder)):
            print(f"ok: {shown}", flush=True)
        proxy.shutdown()


if __name__ == "__main__":
    main(str(Path(sys.argv[1]).absolute()))
