"""An S3 server on loopback, and a proxy in front of it that counts, delays and fails requests."""

import contextlib
import http.client
import http.server
import multiprocessing
import os
import re
import secrets
import socket
import ssl
import struct
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

MINIO = Path(__file__).parents[3] / "build/minio/bin/minio"
KEY, SECRET = "shardkeep-tests", "not-much-of-a-secret"
FAULTS = ["503", "reset", "stall", "lost answer", "error in a 200", "expired"]

_fork = multiprocessing.get_context("fork")
_RUN_BYTES = 1 << 20


def environment(port):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@dataclass
class Server:
    port: int

    def client(self, **options):
        import boto3
        import botocore.config

        config = botocore.config.Config(
            proxies={}, request_checksum_calculation="when_required", **options
        )
        session = boto3.Session(KEY, SECRET, region_name="us-east-1")
        return session.client("s3", endpoint_url=f"http://127.0.0.1:{self.port}", config=config)


def _is_ready(port):
    with contextlib.suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status < 500


@contextlib.contextmanager
def serving(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder]
    if not MINIO.exists():
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    variables = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    variables["HOME"] = str(folder.parent)
    process = subprocess.Popen(
        command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        deadline = time.monotonic() + 60
        while not _is_ready(port):
            assert process.poll() is None, "the S3 server has ended"
            assert time.monotonic() < deadline, "the S3 server did not start"
            time.sleep(0.05)
        yield Server(port)
    finally:
        process.kill()
        process.wait()


class Bucket:
    """Its own requests go past the proxy."""

    def __init__(self, server, proxy=None):
        self.name, self.proxy, self.server = f"b{secrets.token_hex(6)}", proxy, server
        self.url, self.run = f"s3://{self.name}", f"s3://{self.name}/run"
        self.s3 = server.client()
        self.s3.create_bucket(Bucket=self.name)
        self._others_uploads = self._all_uploads()  # MinIO lists those of every bucket

    def sizes(self, prefix=""):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        found = (one for page in pages for one in page.get("Contents", ()))
        return {one["Key"].removeprefix(prefix): one["Size"] for one in found}

    def names(self, prefix="run/"):
        return sorted({key.partition("/")[0] for key in self.sizes(prefix)})

    def uploads(self):
        return [key for key, number in self._all_uploads() - self._others_uploads]

    def _all_uploads(self):
        listing = self.s3.list_multipart_uploads(Bucket=self.name)
        return {(one["Key"], one["UploadId"]) for one in listing.get("Uploads", ())}

    def get(self, key):
        return self.s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, content):
        self.s3.put_object(Bucket=self.name, Key=key, Body=content)

    def damage(self, prefix, part, at=-1):
        key = prefix + next(name for name in self.sizes(prefix) if part in name)
        content = bytearray(self.get(key))
        content[at] ^= 1
        self.put(key, bytes(content))

    def download(self, prefix, folder):
        for name in self.sizes(prefix):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(self.get(prefix + name))

    def empty(self, prefix=""):
        for name in self.sizes(prefix):
            self.s3.delete_object(Bucket=self.name, Key=prefix + name)


class Proxy:
    """A process of its own, which the test and its ranks steer through shared memory."""

    def __init__(self, server_port, certificate=None):
        """With a file that has a certificate and its key, it speaks TLS."""
        self.server_port, self._certificate = server_port, certificate
        self.requests, self.uploaded, self.fetched = (_fork.Value("q") for _ in range(3))
        self.fault, self.first, self.last = (_fork.RawValue("q") for _ in range(3))
        self.delay = _fork.RawValue("d")
        # Patterns for "METHOD path".
        self.refuses, self.refuses_once, self.holds = (_fork.RawArray("c", 100) for _ in range(3))
        self.ignores_conditions, self.refuses_writes, self.holds_data = (
            _fork.RawValue("b") for _ in range(3)
        )

    def __enter__(self):
        listener = _Listener(("127.0.0.1", 0), _Handler)
        listener.proxy, self.port = self, listener.server_port
        if self._certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._certificate)
            listener.socket = context.wrap_socket(listener.socket, server_side=True)
        self._process = _fork.Process(target=listener.serve_forever)
        self._process.start()
        listener.socket.close()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    def fail(self, fault, number, count=1):
        """That request from now, counting from 1, and as many as `count` in all."""
        self.heal()
        self.fault.value, self.first.value = FAULTS.index(fault), number
        self.last.value = number + count - 1

    def heal(self):
        self.last.value = self.requests.value = self.uploaded.value = self.fetched.value = 0


class _Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients hang up, and are killed."""


def _add(counter, amount):
    with counter.get_lock():
        counter.value += amount
        return counter.value


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _handle(self):
        proxy, size = self.server.proxy, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        number = _add(proxy.requests, 1)
        fault = proxy.first.value <= number <= proxy.last.value and FAULTS[proxy.fault.value]
        time.sleep(proxy.delay.value)
        while proxy.holds_data.value and self.command == "PUT" and ".safetensors" in self.path:
            time.sleep(0.005)
        while self._matches(proxy.holds):
            time.sleep(0.005)
        if self._matches(proxy.refuses_once):
            proxy.refuses_once.value = b""
            return self._refuse(403, "AccessDenied")
        if self._matches(proxy.refuses):
            return self._refuse(403, "AccessDenied")
        if fault == "stall":
            self.rfile.read(1)
        if fault in ("reset", "stall") or len(body) < size:
            return self._reset()
        # S3 never puts an error in the body of an object.
        if fault == "error in a 200" and self.command in ("PUT", "POST"):
            return self._refuse(200, "InternalError")
        if fault in ("503", "error in a 200"):
            return self._refuse(503, "SlowDown")
        if fault == "expired" or "Credential=expired" in self.headers.get("Authorization", ""):
            return self._refuse(400, "ExpiredToken")
        if proxy.refuses_writes.value and self.command in ("PUT", "POST", "DELETE"):
            return self._refuse(403, "AccessDenied")
        _add(proxy.uploaded, size)
        answer = self._forward(body)
        if fault == "lost answer":
            answer.read()
            return self._reset()
        return self._pass_on(answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _handle

    def _matches(self, pattern):
        text = pattern.value.decode()
        return text and re.search(text, f"{self.command} {self.path}")

    def _forward(self, body):
        headers = {name.lower(): value for name, value in self.headers.items()}
        if self.server.proxy.ignores_conditions.value and self.command == "PUT":
            headers = self._signed_without_conditions(headers)
        # MinIO hangs up after it refuses a write, which would be a fault that no test asked for.
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.proxy.server_port)
        upstream.request(self.command, self.path, body or None, headers | {"connection": "close"})
        return upstream.getresponse()

    def _signed_without_conditions(self, headers):
        from botocore import auth, awsrequest, credentials

        kept = {k: v for k, v in headers.items() if k.startswith(("x-amz-co", "content-", "host"))}
        request = awsrequest.AWSRequest(self.command, f"http://{headers['host']}{self.path}", kept)
        auth.SigV4Auth(credentials.Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
        return dict(request.headers)

    def _pass_on(self, answer):
        whole = answer.read() if answer.length is None else None
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        if whole is not None:
            self.send_header("Content-Length", str(len(whole)))
        self.end_headers()
        for run in [whole] if whole is not None else iter(lambda: answer.read(_RUN_BYTES), b""):
            _add(self.server.proxy.fetched, len(run))
            self.wfile.write(run)

    def _refuse(self, status, code):
        """As S3 does, it quotes the credentials."""
        quote = self.headers.get("Authorization", "")
        body = f"<Error><Code>{code}</Code><Message>{quote}</Message></Error>".encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.rfile.close()
        self.connection.close()
