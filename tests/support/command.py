"""Runs ``tvfs`` as a user would."""

import subprocess
import sys


def tvfs(*arguments, check=None, **options):
    """Run it in a subprocess. With ``check``, assert that exit status."""
    options.setdefault("text", True)
    command = [sys.executable, "-m", "tensorvfs", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, timeout=240, **options)
    assert "Traceback" not in str(result.stderr), result.stderr
    if check is not None:
        assert result.returncode == check, result.stderr
    return result
