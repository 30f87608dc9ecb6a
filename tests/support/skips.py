"""``--require-all``: a skip for want of a framework, a server or a tool fails the run."""

import re

import pytest

# Whatever is not listed counts as a want, so that a new test cannot go missing unseen either.
_INAPPLICABLE = re.compile(
    r"It (does not declare|cannot write|has no )|Skipped: Here |is not beside the project"
    r"|`make stress` runs this|MinIO ignores|Azurite fails on"
)


def pytest_addoption(parser):
    parser.addoption("--require-all", action="store_true", help=__doc__)


def wants(config):
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if not (config.getoption("--require-all") and reporter):
        return []
    reasons = {report.longrepr[2] for report in reporter.stats.get("skipped", [])}
    return sorted(reason for reason in reasons if not _INAPPLICABLE.search(reason))


def pytest_sessionfinish(session):
    if wants(session.config):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    for reason in wants(config):
        terminalreporter.write_line(f"FAILED for --require-all. {reason}", red=True)
