"""A checkpoint that TensorFlow wrote loads from web servers, archives and the cache."""

import os
import shutil

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import metrics
from tensorvfs.loader.default import layered
from tests.plugins.web_server import web_server
from tests.support.stores import upload

TENSORS = {
    "big": np.random.default_rng(0).standard_normal((1500, 1000), np.float32),
    "step": np.int64(7),
}


@pytest.fixture(scope="module")
def site(tf, tmp_path_factory):
    """Holds ``run/``, with a state file, a V2 and a V1 checkpoint, and archives of it."""
    site = tmp_path_factory.mktemp("site")
    names, values = list(TENSORS), list(TENSORS.values())
    tf.raw_ops.SaveV2(
        prefix=f"{site}/run/model", tensor_names=names, shape_and_slices=["", ""], tensors=values
    )
    tf.raw_ops.Save(filename=f"{site}/run/old.ckpt", tensor_names=names, data=values)
    (site / "run" / "checkpoint").write_text('model_checkpoint_path: "model"\n')
    for kind in ("zip", "tar"):
        shutil.make_archive(site / "run", kind, site, "run")
    return site


def assert_loads(uri):
    with tv.load_checkpoint(uri) as checkpoint:
        np.testing.assert_array_equal(checkpoint["big"][700:702], TENSORS["big"][700:702])
        np.testing.assert_equal(checkpoint.read(), TENSORS)


@pytest.mark.parametrize("name", ["run/model", "run/model.index", "run", "run/old.ckpt"])
@pytest.mark.parametrize("is_plain", [False, True], ids=["full server", "no ranges or listings"])
@pytest.mark.sweep(4)
def test_from_a_web_server_that_wants_a_query(site, name, is_plain):
    with web_server(site) as server:
        server.has_ranges = server.has_listings = not is_plain
        server.refuse = lambda request: None if request.path.endswith("?token=1") else 401
        assert_loads(f"{server.url}/{name}?token=1")


@pytest.mark.parametrize("name", ["run/model", "run/checkpoint", "run", "run/"])
@pytest.mark.parametrize("status", [403, 404])
def test_from_a_server_that_knows_only_files(site, name, status):
    with web_server(site) as server:
        is_file = lambda request: os.path.isfile(request.translate_path(request.path))  # noqa: E731
        server.refuse = lambda request: None if is_file(request) else status
        if status == 403 and name.rstrip("/") == "run":  # A denial is never taken for an absence.
            with pytest.raises(tv.errors.PermissionDeniedError):
                tv.load_checkpoint(f"{server.url}/{name}")
        else:
            assert_loads(f"{server.url}/{name}")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_from_an_archive_on_disk_and_on_a_server(site, kind):
    assert_loads(f"{kind}://run::{site}/run.{kind}")
    with web_server(site) as server:
        assert_loads(f"{kind}://run/model::{server.url}/run.{kind}")


def test_the_second_load_through_the_cache_reads_nothing_from_the_bucket(
    site, serve, gcs_root, tmp_path
):
    upload(site / "run", gcs_root)
    models = serve(layered(gcs_root, "cache", "read_only"), cache_dir=tmp_path)
    assert_loads(models)
    before = metrics.get("bytes_read", "gs")
    assert before > TENSORS["big"].nbytes
    assert_loads(models)
    assert metrics.get("bytes_read", "gs") == before
