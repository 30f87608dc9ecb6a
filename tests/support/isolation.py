"""Keeps a process on loopback, away from real credentials and metadata servers."""

import atexit
import ipaddress
import os
import shutil
import sys
import tempfile
from urllib.parse import urlsplit

SWITCHES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    # Nothing listens on the discard port, so a client that no test configured goes nowhere.
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "AZURE_STORAGE_SERVICE_ENDPOINT": "http://127.0.0.1:9/testing",
    # The default credential then tries neither the metadata server nor a program such as az.
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "AZURE_POD_IDENTITY_AUTHORITY_HOST": "http://127.0.0.1:9",
    "AZURE_AUTHORITY_HOST": "https://127.0.0.1:9",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "HF_ENDPOINT": "http://127.0.0.1:9",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
_FOREIGN = (
    "AZURE_",
    "IDENTITY_",
    "IMDS_",
    "MSI_",
    "FSSPEC_",
    "AWS_",
    "S3_",
    "GCS_",
    "GCE_",
    "GOOGLE_",
    "TENSORVFS_",
    "XDG_CONFIG_",
    "XDG_CACHE_",
    "XDG_STATE_",
)

real_home = os.path.expanduser("~")
escapes = []
"""Every address outside loopback that something tried to reach."""


def isolate():
    """Call this before any cloud client is imported. Subprocesses inherit the switches."""
    for name in list(os.environ):
        if name.startswith(_FOREIGN):
            del os.environ[name]
    home = tempfile.mkdtemp(prefix="tensorvfs-home-")
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(home, ignore_errors=True))
    os.environ.update(SWITCHES, HOME=home)
    sys.addaudithook(refuse_other_hosts)
    # Containers often set this. Each of hundreds of subprocesses would then compile the package.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        hosts = [arguments[1][0]]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        hosts = [arguments[0]]
    elif event == "tensorvfs.request":  # Our client's origin and proxy, before libcurl has them.
        urls = (url if "://" in url else f"//{url}" for url in arguments if url)
        hosts = [urlsplit(url).hostname or url for url in urls]
    else:
        return
    for host in hosts:
        if not _is_loopback(host):
            escapes.append(host)
            raise RuntimeError(f"tests may reach loopback only, not {host!r}")


def _is_loopback(host):
    host = os.fsdecode(host) if host else "localhost"
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
