"""The same calls through TensorFlow's gfile and ours, in twin folders on local disk.

Calls that would spring one of TensorFlow's traps are left out here: see test_differences.py.
"""

import inspect
import os
import random
from collections import Counter

import pytest

from tensorvfs import gfile
from tests.files.support import contents, make

NAMES = ["a", "b", "é [1]"]
PATTERNS = ["*", "*/*", "?", "a/*", "[ab]/[!a]*", "**/a", "a/b", "*/", "é [[]1]", "*/*/*", "b*"]


def outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error).__name__


def test_names_and_arguments_are_tensorflows(tf):
    names = [name for name in dir(tf.io.gfile) if not name.startswith("_")]
    assert sorted(gfile.__all__) == sorted(names)
    for name in names:
        ours, theirs = (
            [(each.name, each.default) for each in inspect.signature(function).parameters.values()]
            for function in (getattr(gfile, name), getattr(tf.io.gfile, name))
        )
        assert ours == theirs, name
    assert {name for name in dir(tf.io.gfile.GFile) if name[0] != "_"} <= set(dir(gfile.GFile))


def store(module, path, mode, text):
    with module.GFile(path, mode) as file:
        file.write(text)
        return file.tell()


def describe(module, path):
    found = module.stat(path)
    return found.is_directory or found.length


OPERATIONS = {
    "exists": lambda m, a, b, flag: m.exists(a),
    "isdir": lambda m, a, b, flag: m.isdir(a),
    "listdir": lambda m, a, b, flag: sorted(m.listdir(a)),
    "stat": lambda m, a, b, flag: describe(m, a),
    "mkdir": lambda m, a, b, flag: m.mkdir(a),
    "makedirs": lambda m, a, b, flag: m.makedirs(a),
    "remove": lambda m, a, b, flag: m.remove(a),
    "rmtree": lambda m, a, b, flag: m.rmtree(a),
    "copy": lambda m, a, b, flag: m.copy(a, b, overwrite=flag),
    "rename": lambda m, a, b, flag: m.rename(a, b, overwrite=flag),
    "write": lambda m, a, b, flag: store(m, a, "w", b),
    "append": lambda m, a, b, flag: store(m, a, "ab", b),
    "read": lambda m, a, b, flag: m.GFile(a, "rb" if flag else "r").read(),
    "walk": lambda m, a, b, flag: sorted(
        (top, sorted(folders), sorted(files)) for top, folders, files in m.walk(a, flag)
    ),
    "glob": lambda m, a, b, flag: sorted(m.glob(a)),
}


def is_trap(name, one, other, flag):
    if name == "copy":
        return (flag and one == other) or os.path.isdir(one)
    return name == "mkdir" and os.path.isfile(one)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sweep(1)
def test_random_operations(tf, tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    twins = {gfile: tmp_path / "ours", tf.io.gfile: tmp_path / "theirs"}
    for folder in twins.values():
        folder.mkdir()
    successes = Counter()
    for _ in range(800):
        name, flag = chance.choice([*OPERATIONS, "write", "rmtree"]), chance.random() < 0.6
        one, other = ("/".join(chance.choices(NAMES, k=chance.choice([1, 1, 2, 3]))) for _ in "ab")
        if (files := sorted(contents(str(twins[gfile])))) and chance.random() < 0.4:
            one = chance.choice(files).rstrip("/")
        if name == "glob":
            one = chance.choice(PATTERNS)
        monkeypatch.chdir(twins[gfile])
        if is_trap(name, one, other, flag):
            continue
        results = []
        for module, folder in twins.items():
            os.chdir(folder)
            results.append(outcome(lambda: OPERATIONS[name](module, one, other, flag)))  # noqa: B023
        assert results[0] == results[1], (name, one, other, flag)
        assert len({str(sorted(contents(str(each)).items())) for each in twins.values()}) == 1
        successes[name] += not str(results[0]).endswith("Error")
    assert all(successes[name] for name in OPERATIONS)


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_random_reads(tf, tmp_path, root, mode):
    chance = random.Random(mode)
    content = "".join(chance.choices("ab \n", k=300)).encode()
    make(root, {"a": content})
    (tmp_path / "a").write_bytes(content)
    with gfile.GFile(f"{root}/a", mode) as ours, tf.io.gfile.GFile(tmp_path / "a", mode) as theirs:
        for _ in range(200):
            name, *arguments = chance.choice(
                [
                    ("read", chance.choice([-2, -1, 0, 1, 7, 1000])),
                    ("readline",),
                    ("readlines",),
                    ("next",),
                    ("size",),
                    ("write", "x"),
                    *[("seek", chance.randrange(-150, 320), chance.randrange(4))] * 4,
                ]
            )
            results = [outcome(lambda: getattr(f, name)(*arguments)) for f in (ours, theirs)]  # noqa: B023
            if name == "seek" and results[1] is None:
                results[1] = theirs.tell()
            assert results[0] == results[1], (name, arguments)
            assert ours.tell() == theirs.tell()


def test_edges(tf, tmp_path, monkeypatch):
    make(str(tmp_path), {"d/a": b"A"})
    os.symlink("nowhere", tmp_path / "dangling")
    os.symlink("d", tmp_path / "link")
    monkeypatch.chdir(tmp_path)
    calls = [
        *(f"m.{name}('')" for name in ("exists", "isdir", "makedirs", "listdir", "stat", "glob")),
        "m.exists('dangling')",
        "m.exists('d/a/')",
        "m.exists(b'd/a'), m.exists(tmp_path / 'd')",
        "m.exists('nosuchscheme://a')",
        "m.join('gs://b', 'x', ''), m.join('a', '/b')",
        "m.join(tmp_path, 'c'), m.join('s3://b', '/x')",
        "m.glob(['d/*', 'd/a']), m.glob('./d/*')",
        "m.glob(f'file://{tmp_path}/d/*'), m.glob(f'{tmp_path}/l*/*')",
        "sorted(top for top, _, _ in m.walk('.'))",
        "list(m.walk('d/'))",
        "m.GFile('d/a', 'x')",
        "m.GFile('d/a', 'rt')",
        "m.GFile('missing').mode",
        "m.GFile('d/a', 'a').read()",
        "m.GFile('d/a', 'a').seek(0)",
        "m.GFile('d/a', 'a').tell()",
        "m.GFile('d/a').fileno()",
        "m.GFile('d/a').seek()",
        "m.GFile('no/parent', 'w').close()",
        "m.copy('d', 'e', overwrite=True)",
        "m.rename('d/a', other, overwrite=True)",
    ]
    for call in calls:
        ours, theirs = (
            outcome(lambda: eval(call, {"m": m, "tmp_path": tmp_path, "other": other}))  # noqa: B023
            for m, other in [(gfile, "memory://a"), (tf.io.gfile, "ram://a")]
        )
        assert ours == theirs, call
