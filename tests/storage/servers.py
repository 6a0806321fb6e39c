"""A real S3 server on loopback, and a relay to it that counts requests and plays faults."""

import http.client
import http.server
import json
import random
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

WEED = Path(__file__).parents[2] / ".judges/seaweedfs/bin/weed"
MINIO = WEED.parents[2] / "minio/bin/minio"
KEY_ID, SECRET = "dummy-key-id", "dummy-secret-for-tests"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY_ID,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
}
_GRPC = 10_000  # SeaweedFS also takes each port plus this


def _free_ports(count):
    while True:
        first = random.SystemRandom().randrange(11_000, 20_000)
        ports = range(first, first + count)
        with suppress(OSError), ExitStack() as stack:
            for port in (*ports, *(port + _GRPC for port in ports)):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return ports


def client_of(port):
    import boto3
    from botocore.config import Config

    return boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY_ID,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=Config(
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )


def seaweedfs(folder):
    master, volume, filer, port = _free_ports(4)
    flags = (
        f"-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.port={master} "
        f"-volume.port={volume} -filer.port={filer} -s3 -s3.port={port} -s3.port.iceberg=0 "
        "-master.volumeSizeLimitMB=1024 -volume.max=100 -volume.preStopSeconds=0"
    )
    return _serving([WEED, "server", f"-dir={folder}", *flags.split()], ENVIRONMENT, folder, port)


def minio(folder):
    port, console = _free_ports(2)
    addresses = ("--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{console}")
    environment = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on"}
    return _serving(
        [MINIO, "server", "--quiet", *addresses, folder / "data"], environment, folder, port
    )


@contextmanager
def _serving(command, environment, folder, port):
    """Gives the port, once the server has a bucket called ``models``."""
    from botocore.exceptions import BotoCoreError, ClientError

    assert command[0].exists(), "These tests need the servers that `make test-s3` installs."
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(120):
                with suppress(BotoCoreError, ClientError):
                    client_of(port).create_bucket(Bucket="models")
                    break
                time.sleep(0.5)
            yield port
        finally:
            server.kill()


class Request(NamedTuple):
    method: str
    key: str
    query: dict
    headers: dict
    body: bytes

    @property
    def sends_a_part(self):
        return "partNumber" in self.query and bool(self.body)


class Relay(http.server.ThreadingHTTPServer):
    """``meddle(request)`` may change the headers. It returns None, "cut", "lost", a status,
    or a status with a code and a message.
    """

    request_queue_size = 128

    def __init__(self, port_behind):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port_behind, self.url = port_behind, f"http://127.0.0.1:{self.server_port}"
        self.meddle, self.seen = lambda _: None, []  # each request, and the length of its reply
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that is killed leaves in mid-request."""

    def bytes_read(self, prefix):
        return sum(
            n for each, n in self.seen if each.method == "GET" and each.key.startswith(prefix)
        )


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def answer(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        key, query = unquote(url.path).removeprefix("/models/"), parse_qs(url.query, True)
        request = Request(self.command, key, query, dict(self.headers), body)
        fault = self.server.meddle(request)
        if isinstance(fault, int | tuple):
            status, code, message = (fault, "Played", SECRET) if isinstance(fault, int) else fault
            text = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
            self.reply(status, [("Content-Length", len(text))], text)
            return
        behind = http.client.HTTPConnection("127.0.0.1", self.server.port_behind)
        behind.request(self.command, self.path, body, request.headers)
        reply = behind.getresponse()
        data = reply.read()
        behind.close()
        self.server.seen.append((request._replace(body=body[:1]), len(data)))
        headers = [each for each in reply.getheaders() if each[0] != "Transfer-Encoding"]
        if reply.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(data)))
        self.close_connection |= bool(fault)
        if fault != "lost":
            self.reply(reply.status, headers, data[: len(data) // 2] if fault else data)

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = answer


class Prefix:
    """A test's own part of the bucket, reached past the relay and without our code."""

    def __init__(self, port, name):
        self.client, self.name = client_of(port), name

    def __truediv__(self, key):
        return f"s3://models/{self.name}/{key}"

    def put(self, key, data):
        self.client.put_object(Bucket="models", Key=f"{self.name}/{key}", Body=data)

    def get(self, key):
        return self.client.get_object(Bucket="models", Key=f"{self.name}/{key}")["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket="models", Key=f"{self.name}/{key}")

    def upload(self, folder, key):
        for file in filter(Path.is_file, folder.rglob("*")):
            name = f"{self.name}/{key}/{file.relative_to(folder)}"
            self.client.upload_file(str(file), "models", name)
        return self / key

    def keys(self, key):
        prefix = f"{self.name}/{key}/"
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket="models", Prefix=prefix
        )
        names = (each["Key"] for page in pages for each in page.get("Contents", []))
        return sorted(name.removeprefix(prefix) for name in names if not name.endswith("/"))

    def download(self, key, folder):
        for name in self.keys(key):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self.client.download_file("models", f"{self.name}/{key}/{name}", str(folder / name))
        return folder

    def open_uploads(self):
        """MinIO lists them only for the whole bucket, and SeaweedFS only for a prefix."""
        listings = (
            self.client.list_multipart_uploads(Bucket="models", Prefix=prefix)
            for prefix in ("", f"{self.name}/")
        )
        found = {each["UploadId"]: each for page in listings for each in page.get("Uploads", [])}
        return [each for each in found.values() if each["Key"].startswith(self.name)]


if __name__ == "__main__":  # FOLDER, for the benchmark
    with seaweedfs(Path(sys.argv[1])) as port, Relay(port) as relay:
        urls = {"AWS_ENDPOINT_URL": relay.url, "SEAWEEDFS_FILER": f"http://127.0.0.1:{port - 1}"}
        print(json.dumps(ENVIRONMENT | urls), flush=True)
        # Each line in sets the delay of a request, and gets the counts since the line before.
        for delay in map(float, sys.stdin):
            relay.meddle = lambda _, delay=delay: time.sleep(delay)
            print(json.dumps([len(relay.seen), relay.bytes_read("")]), flush=True)
            relay.seen.clear()
