import re

from tests.support.shared import PROJECT


def test_the_guide_shows_the_whole_example_as_it_is():
    guide = (PROJECT / "docs/writing-a-plugin.md").read_text(encoding="utf-8")
    example = (PROJECT / "examples/sqlite-plugin/tensorvfs_sqlite.py").read_text(encoding="utf-8")
    shown = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[:4]
    assert "\n\n".join(shown) == example[example.index("import os") :]


def test_the_guide_shows_the_whole_layer_as_it_is():
    guide = (PROJECT / "docs/writing-a-plugin.md").read_text(encoding="utf-8")
    example = (PROJECT / "examples/encrypted_layer.py").read_text(encoding="utf-8")
    shown = re.findall(r"```python\n(.*?)```", guide.partition("that encrypts")[2], re.DOTALL)[:2]
    assert "\n\n".join(shown) == example[example.index("import os") :]


def test_the_guide_shows_the_start_of_the_remote_example_as_it_is():
    guide = (PROJECT / "docs/design/plugins.md").read_text(encoding="utf-8")
    (shown,) = re.findall(r"```python\n(@api.refuse_paths.*?)```", guide, re.DOTALL)
    assert shown in (PROJECT / "examples/sftp_plugin.py").read_text(encoding="utf-8")
