import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorvfs as tv
from tensorvfs.filesystem_api import globbing, paths
from tensorvfs.filesystem_api.globbing import NamePattern

NAMES = ["a", "b", "ab", "ba", "a-b", ".a", "a*", "a?", "a]", "^a", "!a", "d/a", "d/b/a", "da/ab"]
TOKENS = ["a", "b", "d", "-", ".", "*", "?", "[ab]", "[a-c]", "[^a]", "[!b]", "[]a]", "[a-]"]
ESCAPES = [r"\*", r"\?", "[*]", "[?]"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    top = tmp_path_factory.mktemp("tree")
    for name in NAMES:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    return top


@settings(max_examples=400)
@given(
    levels=st.lists(
        st.lists(st.sampled_from(TOKENS + ESCAPES), min_size=1, max_size=3)
        .map("".join)
        .filter(lambda name: name.strip(".")),
        min_size=1,
        max_size=2,
    )
)
def test_matches_are_tensorflows(tf, tree, levels):
    pattern = "/".join([str(tree), *levels])
    filesystem, path = tv.resolve(pattern)
    assert filesystem.get_matching_paths(path) == sorted(tf.io.gfile.glob(pattern))


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("**", "abc", True),
        ("a", "ab", False),
        ("{a,b}", "a", False),
        ("[[]", "[", True),
        ("a[", "a[", True),
        ("[z-a]", "m", False),
        (r"[\]]", "]", True),
        ("?", "\n", True),
        ("a\\", "a\\", True),
    ],
)
def test_corners_of_the_dialect(pattern, name, matches):
    assert NamePattern(pattern).matches(name) == matches


@given(st.text(st.sampled_from(r"ab*?[]\^!-é"), min_size=1))
def test_an_escaped_name_is_literal(name):
    pattern = NamePattern(globbing.escape(name))
    assert (pattern.is_literal, pattern.prefix, pattern.matches(name)) == (True, name, True)


@pytest.mark.timeout(20)
def test_many_stars_do_not_take_exponential_time():
    assert not NamePattern("*a" * 40 + "*b").matches("a" * 250)


@given(start=st.text(min_size=1), name=st.sampled_from(["", "a", "a/b?", "%41"]))
def test_any_text_folds_into_one_literal_name(start, name):
    path = paths.fold(start, name)
    assert paths.unfold(path) == (start, name)
    assert not paths.is_uri(path)
    assert not globbing.has_wildcard(path.partition("/")[0])
