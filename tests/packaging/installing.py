"""A copy of the project, what is built from it, and empty environments to install that in."""

import os
import shutil
import subprocess
import sys
import tomllib
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = Path(__file__).resolve().parents[2]
EXTRAS = ("all", "testing")

# Taken before the process is isolated, so that installers keep the user's settings and caches.
_USERS_VARIABLES = dict(os.environ)


class Failure(Exception):
    pass


def run(*command, cwd=None, variables=None):
    """Give a command's output, or raise ``Failure`` with the end of it."""
    words = [str(word) for word in command]
    variables = {name: v for name, v in (variables or os.environ).items() if name != "PYTHONPATH"}
    process = subprocess.run(
        words, cwd=cwd, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if process.returncode:
        raise Failure(f"$ {' '.join(words)}\n{process.stdout[-8000:]}")
    return process.stdout


def tool(name, *arguments, **variables):
    return run(sys.executable, "-m", name, *arguments, variables=_USERS_VARIABLES | variables)


class Release:
    """The working tree's files, less those that git ignores, in each form that people install."""

    def __init__(self, folder):
        self.folder = folder
        self.tree = folder / "tree"
        listing = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=PROJECT)
        files = [name for name in listing.split("\0") if (PROJECT / name).is_file()]
        for name in files:
            (self.tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, self.tree / name)
        self.listing = folder / "package-files.txt"
        self.listing.write_text("\n".join(n for n in files if n.startswith("tensorvfs/")), "utf-8")

    @cached_property
    def sdist(self):
        return self._build("--sdist", "*.tar.gz")

    @cached_property
    def wheel(self):
        return self._build("--wheel", "*.whl")

    @cached_property
    def git(self):
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for step in (("init",), ("add", "--all"), (*author, "commit", "--message", "Snapshot")):
            run("git", *step, cwd=self.tree)
        return f"git+{self.tree.as_uri()}"

    @cached_property
    def outside(self):
        """A folder with all but the package, so that only an installed one can be imported."""
        left_out = {"tensorvfs", "tensorvfs.egg-info", "build", ".git"}
        return shutil.copytree(
            self.tree,
            self.folder / "outside",
            ignore=lambda folder, names: left_out if Path(folder) == self.tree else (),
        )

    def lowest_versions(self):
        """Pin each dependency to its bound, so that a bound that cannot be installed fails."""
        project = tomllib.loads((self.tree / "pyproject.toml").read_text("utf-8"))["project"]
        extras = project["optional-dependencies"]
        pins, waiting = set(), [*project["dependencies"], f"tensorvfs[{','.join(EXTRAS)}]"]
        while waiting:
            requirement = Requirement(waiting.pop())
            if requirement.name == "tensorvfs":
                waiting += [each for extra in requirement.extras for each in extras[extra]]
                continue
            bounds = [each.version for each in requirement.specifier if each.operator == ">="]
            if not bounds:
                raise Failure(f"{requirement} declares no lowest version")
            pins.add(f"{requirement.name}=={bounds[0]}")
        return sorted(pins)

    def _build(self, kind, pattern):
        tool("uv", "build", kind, "--python", sys.executable, "-o", self.folder / "dist", self.tree)
        (built,) = (self.folder / "dist").glob(pattern)
        return built.as_uri()


class Environment:
    def __init__(self, folder, python):
        tool("uv", "venv", "--no-project", "--no-python-downloads", "--python", python, folder)
        self.python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def pip(self, *arguments, **variables):
        """pip would otherwise reuse a wheel that it built under other conditions."""
        options = ("--no-cache-dir", "--no-compile")
        tool("pip", "--python", self.python, "install", *options, *arguments, **variables)

    def uv(self, *arguments):
        """Several times as fast as pip, for the cases with a hundred packages."""
        tool("uv", "pip", "install", "--python", self.python, *arguments)
