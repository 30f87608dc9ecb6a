"""The manual's examples run, its links lead somewhere, and its tables are those of the code."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from docs import renew_tables
from tests import servers
from tests.support.c_plugins import CAN_BUILD
from tests.support.shared import PROJECT

PAGES = [*sorted(PROJECT.glob("*.md")), *sorted(PROJECT.glob("docs/**/*.md"))]
NEEDS = {
    "docs/tutorial.md": ("tensorflow", "torch"),
    "docs/saving.md": ("torch", "jax"),
    "docs/frameworks.md": ("tensorflow", "torch", "jax", "transformers"),
    "docs/design/frameworks.md": ("torch", "jax"),
}
BLOCK = re.compile(r"^(?<!<!-- not run -->\n)```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.relative_to(PROJECT).as_posix()


def examples(page, language):
    return [code for kind, code in BLOCK.findall(page.read_text("utf-8")) if kind == language]


@pytest.mark.parametrize(
    ("page", "language"),
    [
        pytest.param(page, language, id=f"{name_of(page)}-{language}")
        for page in PAGES
        for language in ("python", "sh")
        if examples(page, language)
    ],
)
@pytest.mark.slow
def test_examples_run(page, language, tmp_path):
    for module in NEEDS.get(name_of(page), ()):
        if not importlib.util.find_spec(module):
            pytest.skip(f"{module} is not installed")
    if (page.name, language) == ("writing-a-plugin.md", "sh") and not CAN_BUILD:
        pytest.skip("native plugins need Linux and a C compiler")
    needs_azure = any("az://" in code for code in examples(page, language))
    if needs_azure and not shutil.which("azurite-blob"):
        pytest.skip("azurite-blob is not on PATH; `make tools` installs it")
    shutil.copytree(PROJECT / "examples", tmp_path / "examples")
    script = tmp_path / "page"
    script.write_text("\n".join(examples(page, language)), "utf-8")
    command = [sys.executable, script] if language == "python" else ["bash", "-e", script]
    azure = servers.azurite() if needs_azure else nullcontext()
    with servers.moto(), servers.fake_gcs(), azure:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        result = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


def test_pages_that_the_source_names_exist():
    sources = [
        file for top in ("tensorvfs", "benchmarks") for file in PROJECT.glob(f"{top}/**/*.py")
    ]
    named = {
        page for file in sources for page in re.findall(r"docs/\S+\.md", file.read_text("utf-8"))
    }
    assert named and named <= set(map(name_of, PAGES))


@pytest.mark.parametrize("page", renew_tables.GENERATED, ids=name_of)
def test_generated_tables_are_current(page):
    current = renew_tables.renewed(page)
    assert page.read_text("utf-8") == current, "run `python -m docs.renew_tables`"
