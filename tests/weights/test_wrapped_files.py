"""Weights that lie behind something else: a user block, an archive, a link or an encoding."""

import gzip
import shutil
import tarfile
import zipfile

import h5py
import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tests.support.stores import read
from tests.weights.samples import FIXTURES

VALUES = np.arange(600.0).reshape(20, 30)


@pytest.mark.parametrize("name", ["weights.h5", "weights.mat", "weights"])
@pytest.mark.parametrize("size", [512, 2048, 4096, 1 << 20])
@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_hdf5_opens_after_a_user_block(version, size, name, tmp_path):
    with h5py.File(path := tmp_path / name, "w", userblock_size=size, libver=version) as file:
        file["plain"] = VALUES
        file.create_dataset("group/tiled", data=VALUES, chunks=(7, 8), compression="gzip")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    arrays = tv.load_checkpoint(path).read()
    assert arrays.keys() == {"plain", "group/tiled"}
    assert all(np.array_equal(each, VALUES) for each in arrays.values())


def test_a_tar_archive_is_not_taken_for_the_hdf5_file_in_it(tmp_path):
    with tarfile.open(tmp_path / "models.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.add(FIXTURES / "legacy.h5", "legacy.h5")
    with pytest.raises(errors.DataLossError, match="a tar archive"):
        tv.load_checkpoint(tmp_path / "models.tar")


def zipped(path, members, method):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("data", "{}")
        for name, fixture in members.items():
            archive.writestr(name, (FIXTURES / fixture).read_bytes())
    return path


@pytest.mark.parametrize(
    ("members", "method"),
    [
        ({"policy.optimizer.pth": "module.pt", "policy.pth": "training.pt"}, zipfile.ZIP_STORED),
        ({"run/policy.pt": "training.pt"}, zipfile.ZIP_STORED),
        ({"run/policy.pt": "training.pt"}, zipfile.ZIP_DEFLATED),
        ({"optimizer.pt": "module.pt", "a long name.h5": "legacy.h5"}, zipfile.ZIP_DEFLATED),
        ({"m.safetensors": "hub/model-00001-of-00002.safetensors"}, zipfile.ZIP_STORED),
        ({"m.keras": "model.keras"}, zipfile.ZIP_STORED),
    ],
)
def test_a_zip_of_weights_gives_the_address_that_opens_them(members, method, tmp_path):
    with pytest.raises(errors.DataLossError, match="open zip://") as raised:
        tv.load_checkpoint(zipped(tmp_path / "agent.zip", members, method))
    address = raised.value.message.rpartition("open ")[2]
    assert tools.diff(address, FIXTURES / list(members.values())[-1]).ok


@pytest.mark.parametrize(
    ("name", "opened"),
    [
        ("model.safetensors", ""),
        ("model.safetensors", "model.safetensors"),
        ("model.safetensors.index.json", ""),
        ("model-00002-of-00002.safetensors", ""),
        ("last.pt", "last.pt"),
        ("model.index", "model"),
    ],
)
def test_a_file_of_a_model_that_links_to_nothing_is_called_so(name, opened, tmp_path):
    if name.endswith("2.safetensors"):
        shutil.copytree(FIXTURES / "hub", tmp_path, dirs_exist_ok=True)
        (tmp_path / name).unlink()
    (tmp_path / name).symlink_to("../../blobs/0123")
    with pytest.raises(errors.NotFoundError, match="symbolic link whose target is missing"):
        tv.load_checkpoint(tmp_path / opened)


def test_a_shard_that_links_to_nothing_is_called_so(tmp_path):
    prefix = tv.save_checkpoint(tmp_path / "model", {"w": VALUES})
    (shard := tmp_path / "model.data-00000-of-00001").unlink()
    shard.symlink_to("../blobs/0123")
    with pytest.raises(errors.NotFoundError, match="symbolic link whose target is missing"):
        tv.load_checkpoint(prefix).read()


@pytest.mark.parametrize("name", ["m.safetensors", "m.index", "m.data-00000-of-00001"])
def test_a_file_that_its_store_keeps_compressed_is_called_so(name, gcs_root, gcs_server):
    prefix = f"{gcs_root}/{name if name.endswith('safetensors') else 'm'}"
    tv.save_checkpoint(prefix, {"w": VALUES})
    bucket, key = f"{gcs_root}/{name}".removeprefix("gs://").split("/", 1)
    stored = gzip.compress(read(f"{gcs_root}/{name}"))
    gcs_server.put(bucket, key, stored, {"contentEncoding": "gzip"})
    with pytest.raises(errors.UnimplementedError, match=f"{name}: .*Content-Encoding: gzip"):
        tv.load_checkpoint(prefix).read()
