"""Runs tests in another platform's Python: ``make windows`` under Wine, ``make arm`` under qemu.

The servers run on this side, and all speak TLS. Further arguments replace the choice of tests.
"""

import json
import os
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests import servers
from tests.servers.proxy import faulty_proxy
from tests.servers.tls import certificate
from tests.support import isolation
from tests.support.shared import PROJECT
from tests.test_docs import examples

TESTS = [
    "tests/conformance/test_sound_plugins.py::TestLocal",
    "tests/conformance/test_sound_plugins.py::TestLocalByRelativePath",
    "tests/stored",
    *sorted(f"tests/platforms/{each.name}" for each in Path(__file__).parent.glob("test_*.py")),
    "tests/platforms/with_servers.py",
]
_AUTHORITIES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_ADD_ROOT = """
import ctypes, sys
der = bytes.fromhex(sys.argv[1])
sys.exit(not ctypes.windll.crypt32.CertAddEncodedCertificateToSystemStoreW("ROOT", der, len(der)))
"""


@contextmanager
def windows(scratch):
    """Return Python's command. The servers' certificate is in the store of a throwaway Windows."""
    home = PROJECT / ".windows"
    os.environ.update(
        WINEPREFIX=str(scratch / "wine"),
        WINEDEBUG="-all",
        # Wine is to download nothing, and numpy needs Microsoft's own C library.
        WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe,winemenubuilder.exe=;ucrtbase=n,b",
        WINEPATH=f"{home};{home}/Library/bin",
        PYTHONPATH=f"Z:{PROJECT}",
        PYTHONPYCACHEPREFIX=f"Z:{scratch}/bytecode",
    )
    (scratch / "wine").mkdir()
    python = ["wine", str(home / "python.exe")]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run(["wineserver", "--persistent"], check=True, **quiet)
    try:
        # Told of a later version, libcurl checks certificates by a call that Wine 8 refuses.
        subprocess.run(["wine", "winecfg", "-v", "win7"], check=True, **quiet)
        shutil.copy(home / "bcryptprimitives.dll", scratch / "wine/drive_c/windows/system32")
        root = ssl.PEM_cert_to_DER_cert(certificate().public.read_text())
        run([*python, "-c", _ADD_ROOT, root.hex()])
        yield python
    finally:
        for flag in ("--kill", "--wait"):  # Only this prefix's server.
            subprocess.run(["wineserver", flag], **quiet)


@contextmanager
def arm(scratch):
    """Return Python's command, with a copy of the package whose C is compiled for ARM."""
    home, package = PROJECT / ".arm", scratch / "source/tensorvfs"
    shutil.copytree(PROJECT / "tensorvfs", package, ignore=shutil.ignore_patterns("*.so"))
    flags = ["-O2", "-Wall", "-Werror", "-shared", "-fPIC", f"-I{home}/include/python3.11"]
    kernels = package / "base/_kernels"
    run(["aarch64-linux-gnu-gcc", *flags, f"{kernels}.c", "-o", f"{kernels}.abi3.so"])
    # The kernel cannot start an ARM program, so Python is told that this script is its program.
    python = scratch / "python"
    write_script(
        python,
        ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-0", python, home / "bin/python3.11"],
    )
    os.environ.update(
        SSL_CERT_FILE=str(certificate().public),
        PYTHONHOME=str(home),
        PYTHONPATH=f"{package.parent}:{PROJECT}",
        PYTHONPYCACHEPREFIX=str(scratch / "bytecode"),
        PYTHONSAFEPATH="1",
    )
    yield [python]


def write_script(path, command):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)


def run(command, **options):
    """Python under Wine needs pipes for its standard streams."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **streams, **options) as process:
        process.stdin.close()
        while text := process.stdout.read1():
            sys.stdout.buffer.write(text)
            sys.stdout.flush()
    if process.returncode:
        sys.exit(f"{shlex.join(map(str, command))} ended with status {process.returncode}")


def start_servers(stack):
    """Return the variables that point at them."""
    before, tls = dict(os.environ), certificate().server
    stack.enter_context(servers.minio(tls=True))
    stack.enter_context(servers.fake_gcs(tls))
    origin, _, account = stack.enter_context(servers.azurite()).endpoint.rpartition("/")
    front = stack.enter_context(faulty_proxy(origin, tls))
    os.environ["AZURE_STORAGE_SERVICE_ENDPOINT"] = f"{front.endpoint}/{account}"
    os.environ["TENSORVFS_GS_ANONYMOUS"] = "true"
    return dict(os.environ.items() - before.items())


def run_readme(python, folder):
    shutil.copytree(PROJECT / "examples", folder / "examples")
    write_script(folder / "tvfs", [*python, "-m", "tensorvfs"])
    readme, env = PROJECT / "README.md", os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    run(["bash", "-exc", "\n".join(examples(readme, "sh"))], cwd=folder, env=env)
    (folder / "readme.py").write_text("\n".join(examples(readme, "python")), "utf-8")
    run([*python, "readme.py"], cwd=folder)


def main(platform, *tests):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The servers are to end too.
    isolation.isolate()
    for name in _AUTHORITIES:
        os.environ.pop(name, None)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="platform-")))
        os.environ["PLATFORM_SERVERS"] = json.dumps(start_servers(stack))
        python = stack.enter_context({"windows": windows, "arm": arm}[platform](scratch))
        if not tests:
            run_readme(python, scratch / "readme")
        options = ["-q", "-p", "no:cacheprovider", "-o", "pythonpath=", "--import-mode=append"]
        run([*python, "-m", "pytest", *options, *(tests or TESTS)], cwd=PROJECT)


if __name__ == "__main__":
    main(*sys.argv[1:])
