"""What a file on the Hugging Face Hub costs, and who sees the token."""

import collections

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tests.plugins.fake_hub import hub
from tests.support.stores import read, write


@pytest.fixture
def limits():
    return []


@pytest.fixture
def seen(tmp_path, limits):
    with hub(tmp_path, requests := [], limits) as endpoint:
        tv.configure("hf", storage_options={"endpoint": endpoint})
        yield requests
    tv.unregister_filesystem("hf")


def test_a_file_costs_one_resolve_and_no_listing_for_each_range(seen, tmp_path):
    tensors = {f"t{number}": np.full(300_000, number, np.float32) for number in range(12)}
    tv.save_checkpoint(tmp_path / "owner/model/model.safetensors", tensors)
    filesystem, path = tv.resolve("hf://owner/model/model.safetensors")
    assert filesystem.read_hints.parallelism > 1
    with tv.load_checkpoint("hf://owner/model/model.safetensors") as checkpoint:
        opening = len(seen)
        for name in ("t7", "t2", "t9"):
            assert (checkpoint[name] == tensors[name]).all()
    assert collections.Counter(kind for kind, _ in seen)["resolve"] == 1
    assert {kind for kind, _ in seen[opening:]} == {"cdn"}
    with filesystem.new_random_access_file(path) as file:
        assert file.stat() == filesystem.stat(path)


def test_a_login_counts_at_once_and_the_token_stays_on_the_hub(seen, tmp_path, monkeypatch):
    write(f"{tmp_path}/owner/gated/file", b"content")
    with pytest.raises(errors.PermissionDeniedError):
        read("hf://owner/gated/file")
    monkeypatch.setenv("HF_TOKEN", "sesame-token")
    assert read("hf://owner/gated/file") == b"content"
    assert {headers["Authorization"] for kind, headers in seen if kind == "cdn"} == {None}


def test_a_file_that_changed_since_its_listing_is_not_passed_off_as_that_one(seen, tmp_path):
    write(f"{tmp_path}/owner/model/file", b"old")
    filesystem, path = tv.resolve("hf://owner/model/file")
    listed = filesystem.stat(path)
    write(f"{tmp_path}/owner/model/file", b"new")
    with pytest.raises(errors.AbortedError):
        filesystem.open_listed_file(path, listed)


def test_a_mirror_without_etags_never_mixes_two_versions(seen, tmp_path):
    write(f"{tmp_path}/owner/model/untagged", b"old" * 3_000_000)
    filesystem, path = tv.resolve("hf://owner/model/untagged")
    with filesystem.new_random_access_file(path) as file:
        assert file.read(0, 3) == b"old"
        write(f"{tmp_path}/owner/model/untagged", b"new" * 3_000_000)
        with pytest.raises(errors.AbortedError):
            file.read(8_999_997, 3)


def test_a_rate_limit_on_the_look_at_a_repository_is_waited_for(seen, limits, tmp_path):
    write(f"{tmp_path}/owner/model/file", b"content")
    limits.append('"api";r=0;t=9000')
    with pytest.raises(errors.UnavailableError, match="wait of 9000 s"):
        read("hf://owner/model/file")
    limits.append('"api";r=0;t=1')
    assert read("hf://owner/model/file") == b"content"
