"""Installs the project as users do, outside the checkout, and uses each installation.

    python -m tests.packaging [--newest PYTHON] [--keep FOLDER] [PATTERN ...]

A case is a source (wheel, sdist, git) under a condition, as in ``sdist-no-compiler``. The
``tests-`` cases run the project's own tests. All need a package index, so pytest leaves them out.
"""

import argparse
import re
import shlex
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from tests import servers
from tests.packaging.installing import EXTRAS, Environment, Failure, Release, run
from tests.support import isolation

SOURCES = ("wheel", "sdist", "git")
CONDITIONS = ("no-extras", "all-extras", "no-compiler", "lowest", "newest")
TESTS = (
    "tests/checkpoint/test_reader.py",
    "tests/checkpoint/test_rewriting.py",
    "tests/checkpoint/test_inspecting.py",
    "tests/cloud/test_reading.py",
    "tests/cloud/test_writing.py",
    "tests/commands/test_looking.py",
)
_BUILT = shutil.ignore_patterns("*.so")  # Another case may have built these in the tree.


def install_and_use(source, condition, release, environment):
    url = getattr(release, source)
    has_extras = condition not in ("no-extras", "no-compiler")
    if has_extras:
        pins = release.lowest_versions() if condition == "lowest" else ()
        environment.uv(f"tensorvfs[{','.join(EXTRAS)}] @ {url}", *pins)
    elif condition == "no-compiler":
        environment.pip(url, CC=str(release.folder / "no-such-compiler"))
    else:
        environment.pip(url)
    has_shim = source == "wheel" or condition != "no-compiler"
    flags = ["--extras"] * has_extras + ["--shim"] * has_shim
    smoke = ("-m", "tests.packaging.smoke", *flags, release.listing)
    return run(environment.python, *smoke, cwd=release.outside)


def run_tests(condition, release, environment):
    pins = release.lowest_versions() if condition == "lowest" else ()
    helpers = "flask flask-cors google-crc32c hypothesis moto[s3] pytest-timeout pytest-xdist"
    environment.uv(f"tensorvfs[{','.join(EXTRAS)}] @ {release.wheel}", *helpers.split(), *pins)
    # These tests make arrays of types that the lowest ml_dtypes lacks, such as int2 and float4.
    choice = ("-k", "not test_each_type_is_kept_or_reported and not float4") if pins else ()
    return run(environment.python, "-m", "pytest", "-q", *TESTS, *choice, cwd=release.outside)


def collect_tests(release, environment):
    """The dev extra has all that the tests import, but for the three frameworks."""
    environment.uv("--editable", f"{release.tree}[dev]")
    return run(environment.python, "-m", "pytest", "-q", "--collect-only", cwd=release.tree)


def follow_readme(release, environment):
    """A Python that starts in the clone imports its source, so that needs the C extension."""
    clone = shutil.copytree(release.tree, release.folder / "clone", ignore=_BUILT)
    command = re.search(r"pip install (.*)", (clone / "README.md").read_text("utf-8"))[1]
    with chdir(clone):
        environment.pip(*shlex.split(command, comments=True))
    program = "import tensorvfs.runtime.tensorflow._shim as shim; print(shim.__file__)"
    return run(environment.python, "-c", program, cwd=clone)


CASES = {
    **{f"{s}-{c}": partial(install_and_use, s, c) for c in CONDITIONS for s in SOURCES},
    "tests-lowest": partial(run_tests, "lowest"),
    "tests-newest": partial(run_tests, "newest"),
    "tests-dev-extra": collect_tests,
    "readme": follow_readme,
}


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.packaging",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="the cases, as in 'wheel-*'")
    parser.add_argument("--newest", metavar="PYTHON", default=">=3.13", help="a path or a version")
    parser.add_argument("--keep", metavar="FOLDER", type=Path, help="a new folder to work in")
    options = parser.parse_args()
    chosen = [name for name in CASES if any(fnmatch(name, each) for each in options.patterns)]
    if not chosen:
        parser.error(f"no case matches; they are {', '.join(CASES)}")
    # The lowest versions have wheels only for the oldest Python that the project supports.
    pythons = {"lowest": "3.11", "newest": options.newest}

    isolation.isolate()
    failed = []
    with ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        release = Release(folder.resolve())
        stack.enter_context(servers.moto())
        stack.enter_context(servers.fake_gcs())
        for name in chosen:
            started = time.monotonic()
            try:
                python = pythons.get(name.partition("-")[2], sys.executable)
                output = CASES[name](release, Environment(release.folder / name, python))
                outcome = f"ok: {output.splitlines()[-1]}"
            except Failure as failure:
                failed.append(name)
                outcome = f"FAILED\n{failure}"
            print(f"{name:18} {time.monotonic() - started:4.0f} s  {outcome}", flush=True)
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
