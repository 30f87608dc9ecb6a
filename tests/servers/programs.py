"""Other people's servers, each in a process of its own."""

import http.client
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from unittest import mock

from tests.servers.tls import certificate
from tests.support.isolation import SWITCHES

BUCKET = "bucket"
ACCESS_KEY, SECRET_KEY = SWITCHES["AWS_ACCESS_KEY_ID"], SWITCHES["AWS_SECRET_ACCESS_KEY"]

_MOTO = """
import gc, io, logging, os, sys, threading
os.environ["MOTO_DISABLE_GLOBAL_CORS"] = "true"  # These two add to the time of every request.
logging.getLogger("werkzeug").setLevel(logging.ERROR)
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import run_simple
moto, lock = create_backend_app("s3"), threading.Lock()

def one_change_at_a_time(environ, start_response):  # moto checks a condition, and writes later.
    if environ["REQUEST_METHOD"] in ("GET", "HEAD"):
        return moto(environ, start_response)
    length = int(environ.get("CONTENT_LENGTH") or (-1 if "wsgi.input_terminated" in environ else 0))
    environ["wsgi.input"] = io.BytesIO(environ["wsgi.input"].read(length))
    with lock:
        return moto(environ, start_response)

gc.freeze()
run_simple("127.0.0.1", int(sys.argv[1]), one_change_at_a_time, threaded=True)
"""
_GCS_EMULATOR = """
import sys, threading
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket=sys.argv[2]).start()
threading.Event().wait()
"""


@contextmanager
def environment(**variables):
    """Set some variables for a while, leaving the others to whoever changes them meanwhile."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@dataclass
class S3Server:
    endpoint: str

    @cached_property
    def client(self):
        """botocore's own client, to set things up and check them without our code."""
        import botocore.handlers
        import botocore.session

        authority = str(certificate().public) if self.endpoint.startswith("https") else None
        with mock.patch.dict(os.environ, SWITCHES):
            client = botocore.session.Session().create_client(
                "s3", endpoint_url=self.endpoint, verify=authority
            )
        # With an empty body, this header leaves older versions waiting on MinIO.
        client.meta.events.unregister("before-call.s3", botocore.handlers.add_expect_header)
        return client

    def create_bucket(self, name):
        self.client.create_bucket(Bucket=name)

    def put(self, bucket, name, content):
        self.client.put_object(Bucket=bucket, Key=name, Body=content)

    def keys(self, bucket, prefix):
        """Give the first 1,000 keys below a prefix, relative to it."""
        listed = self.client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
        return [each["Key"][len(prefix) :] for each in listed if each["Key"] != prefix]

    def delete_all(self, bucket, prefix):
        for name in self.keys(bucket, prefix):
            self.client.delete_object(Bucket=bucket, Key=prefix + name)


@contextmanager
def moto():
    """Run moto's S3, and give its ``S3Server``."""
    port = free_port()
    with running([sys.executable, "-c", _MOTO, str(port)], port, "/") as endpoint:
        yield from _serve_s3(endpoint)


@contextmanager
def minio(folder=None, *, is_default=True, tls=False):
    """Run MinIO with its data in a new folder under ``folder``, and give its ``S3Server``.

    Unless ``is_default``, the environment is left alone.
    """
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="minio-", dir=folder) as data:
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", data]
        account = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
        if tls:
            command += ["--certs-dir", str(certificate().public.parent)]
        with running(command, port, "/minio/health/cluster", account, tls) as endpoint:
            yield from _serve_s3(endpoint, is_default)


@contextmanager
def seaweedfs():
    """Run SeaweedFS, and give its ``S3Server``. The environment is left alone."""
    services = "s3", "master", "volume", "filer"
    flags = [f"-{each}.port{kind}" for each in services for kind in ("", ".grpc")]
    with ExitStack() as taken:  # Held together, so that they differ.
        listeners = [taken.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in flags]
        ports = [each.getsockname()[1] for each in listeners]
    with tempfile.TemporaryDirectory(prefix="weed-") as data:
        command = [
            *("weed", "server", "-s3", f"-dir={data}", "-ip=127.0.0.1", "-master.telemetry=false"),
            *("-s3.port.iceberg=0", "-volume.max=100", "-master.volumeSizeLimitMB=256"),
            *("-master.raftHashicorp", "-volume.minFreeSpace=0"),
            *(f"-{each}.localSocket={data}/{each}.sock" for each in ("s3", "filer")),
            *(f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
        ]
        with running(command, ports[0], "/healthz") as endpoint:
            yield from _serve_s3(endpoint, is_default=False)


@contextmanager
def gcs_emulator():
    """Run gcp-storage-emulator, and give its endpoint."""
    port = free_port()
    command = [sys.executable, "-c", _GCS_EMULATOR, str(port), BUCKET]
    with (
        running(command, port, f"/storage/v1/b/{BUCKET}") as endpoint,
        environment(STORAGE_EMULATOR_HOST=endpoint),
    ):
        yield endpoint


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _serve_s3(endpoint, is_default=True):
    server = S3Server(endpoint)
    server.create_bucket(BUCKET)
    account = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    with environment(AWS_ENDPOINT_URL=endpoint, **account) if is_default else nullcontext():
        yield server


@contextmanager
def running(command, port, health_path, variables=None, tls=False):
    """Run a server until the block ends, and give its endpoint."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            env=os.environ | SWITCHES | (variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            deadline = time.monotonic() + 120
            while not _is_healthy(port, health_path, tls):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode()}")
                time.sleep(0.05)
            yield f"http{'s' if tls else ''}://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


def _is_healthy(port, path, tls):
    if tls:
        context = ssl.create_default_context(cafile=certificate().public)
        connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=30, context=context)
    else:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
