"""safetensors, npz and other people's formats on the one engine."""

import bz2
import io
import json
import multiprocessing
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices

import tensorvfs as tv
from tensorvfs import errors, metrics
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats import registry
from tensorvfs.cli.main import tvfs
from tensorvfs.format_api import Checksum, Chunk, Codec, Format, Index, Match, Spec, dtype_named
from tests.checkpoint import crafting
from tests.checkpoint.oracle import assert_holds, assert_same
from tests.support.expected import digest
from tests.support.shared import PROJECT, cases
from tests.support.stores import upload, write

CUBE = np.arange(6 * 5 * 7, dtype=np.int32).reshape(6, 5, 7)
SINGLE_FILES = [case for case in cases("safetensors", "npz") if case.id != "safetensors-sharded"]


def safetensors(tensors, **metadata):
    """Each tensor is its type's code, its shape and its bytes."""
    header, data = {"__metadata__": metadata}, b""
    for name, (code, shape, stored) in tensors.items():
        offsets = [len(data), len(data := data + stored)]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def npz(tensors, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array)
    return buffer.getvalue()


def encoded(format, array):
    if format == "npz":
        return npz({"w": array})
    return safetensors({"w": ("I32", array.shape, array.tobytes())})


BOTH = pytest.mark.parametrize("format", ["safetensors", "npz"])


def run(*words):
    result = CliRunner().invoke(tvfs, ["ckpt", *map(str, words)], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.mark.parametrize("store", ["local", "s3"])
@pytest.mark.parametrize(("folder", "expected"), SINGLE_FILES)
def test_public_files(folder, expected, store, request):
    root = request.getfixturevalue(f"{store}_root")
    upload(folder, root)
    checkpoint = tv.load_checkpoint(f"{root}/{expected['open']}")
    arrays = checkpoint.read()
    assert checkpoint.format == expected["kind"]
    found = {
        name: {
            "dtype": tensor.dtype.name,
            "shape": list(tensor.shape),
            "sha256": digest(arrays[name]),
        }
        for name, tensor in checkpoint.items()
        if tensor.dtype.size
    }
    assert found == expected["tensors"]
    for name in [name for name in found if arrays[name].ndim][:5]:
        assert_same(checkpoint[name][1::2], arrays[name][1::2])


@BOTH
@pytest.mark.parametrize("name", ["m", "m.sft", "m.npz", "m.safetensors", "m.index"])
def test_content_decides_the_format(memory_root, format, name):
    write(f"{memory_root}/{name}", encoded(format, CUBE))
    checkpoint = tv.load_checkpoint(f"{memory_root}/{name}")
    assert (checkpoint.format, checkpoint.num_shards, checkpoint.metadata) == (format, 1, {})
    assert_holds(pickle.loads(pickle.dumps(checkpoint)), {"w": CUBE})


def test_a_v2_prefix_may_end_as_another_format_does(tmp_path):
    tv.save_checkpoint(tmp_path / "m", {"w": CUBE})
    for file in list(tmp_path.iterdir()):
        file.rename(tmp_path / file.name.replace("m", "m.safetensors", 1))
    assert tv.load_checkpoint(tmp_path / "m.safetensors").format == "tensorflow"


@BOTH
def test_every_command_on_every_backend(root, format):
    write(source := f"{root}/m.{format}", encoded(format, CUBE))
    assert f"({format}, 1 shard)" in run("ls", source)[1]
    assert "[35 36]" in run("show", source, "w", "--slice", "1,0,:2")[1]
    status, said = run("verify", source)
    assert status == 0 and ("has no checksums" in said) == (format == "safetensors")
    assert run("cp", source, f"{root}/copy/")[0] == run("cp", source, f"{root}/copy/")[0] == 0
    assert run("cp", "-n", source, f"{root}/copy/")[0] == 1
    assert run("diff", source, f"{root}/copy/m.{format}")[0] == 0


@BOTH
def test_a_slice_reads_little(tmp_path, format):
    array = np.arange(1 << 20, dtype=np.int32).reshape(1024, -1)
    (tmp_path / "m").write_bytes(encoded(format, array))
    before = metrics.get("bytes_read")
    assert_same(tv.load_checkpoint(tmp_path / "m")["w"][500:502], array[500:502])
    assert metrics.get("bytes_read") - before < 30_000


@BOTH
@pytest.mark.parametrize("was_closed", [False, True])
def test_a_file_replaced_by_one_of_its_length_is_never_mixed_in(root, format, was_closed):
    write(uri := f"{root}/m", encoded(format, np.zeros(1 << 19, np.int32)))
    checkpoint = tv.load_checkpoint(uri)
    pickled = pickle.dumps(checkpoint)
    if was_closed:
        checkpoint.close()
    write(uri, encoded(format, np.ones(1 << 19, np.int32)))
    with suppress(errors.AbortedError):
        assert not checkpoint["w"][-3:].any() and not checkpoint["w"].numpy().any()
    with pytest.raises(errors.AbortedError, match="replaced"):
        pickle.loads(pickled).read()


@BOTH
def test_an_open_file_may_lose_its_name_but_not_be_written_in_place(tmp_path, format):
    (file := tmp_path / "m").write_bytes(encoded(format, CUBE))
    checkpoint = tv.load_checkpoint(file)
    file = file.rename(tmp_path / "moved")
    assert_same(checkpoint["w"][1], CUBE[1])
    file.write_bytes(encoded(format, CUBE + 1) + b" ")
    for read in (checkpoint.read, lambda: checkpoint["w"][1]):
        with pytest.raises(errors.AbortedError, match="changed"):
            read()


LAYOUTS = {
    "plain": CUBE,
    "fortran": np.asfortranarray(CUBE),
    "big": CUBE.astype(">i4"),
    "fortran big": np.asfortranarray(CUBE, ">i4"),
}
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sweep(2)
def test_npz_in_every_layout_and_compression(tmp_path, method):
    noise = np.random.default_rng(0).integers(0, 9, 150_000)
    others = {"noise": noise, "none": np.zeros((0, 2)), "one": np.array(2.5)}
    (tmp_path / "m").write_bytes(npz(LAYOUTS | others | {"text": np.array(["é", ""])}, method))
    text = np.array(["é".encode(), b""], object)
    assert_holds(
        tv.load_checkpoint(tmp_path / "m"), dict.fromkeys(LAYOUTS, CUBE) | others | {"text": text}
    )
    assert tools.verify(tmp_path / "m").without_checksum == []
    crafting.flip(tmp_path / "m", (tmp_path / "m").read_bytes().index(b"none.npy") - 100)
    with pytest.raises(errors.DataLossError, match="noise"):
        tv.load_checkpoint(tmp_path / "m").read()


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    (file := tmp_path_factory.mktemp("layouts") / "m").write_bytes(npz(LAYOUTS))
    return tv.load_checkpoint(file)


@settings(max_examples=100)
@given(index=basic_indices(CUBE.shape))
def test_slices_of_every_layout(layouts, index):
    for tensor in layouts.values():
        assert_same(tensor[index], CUBE[index])


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_member_that_unpacks_to_more_than_it_declares_is_stopped(tmp_path, method):
    np.save(buffer := io.BytesIO(), np.zeros(4, np.float32))
    packer = bz2.BZ2Compressor() if method == zipfile.ZIP_BZIP2 else zlib.compressobj(wbits=-15)
    body = packer.compress(buffer.getvalue() + bytes(24 << 20)) + packer.flush()
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        archive.writestr("w.npy", body)
        (member,) = archive.infolist()
        member.compress_type, member.file_size = method, buffer.tell()
    tracemalloc.start()
    try:
        with pytest.raises(errors.DataLossError, match="unpacks to more"):
            tv.load_checkpoint(tmp_path / "m.npz").read()
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


def test_no_tool_clears_a_tensor_that_it_could_not_read(tmp_path):
    tensors = {"w": ("F32", [1], bytes(4)), "odd": ("F9", [2], b"\x7f\xff\0")}
    (file := tmp_path / "m").write_bytes(safetensors(tensors, note="kept"))
    checkpoint = tv.load_checkpoint(file)
    assert (checkpoint["odd"].nbytes, checkpoint.metadata) == (3, {"note": "kept"})
    with pytest.raises(errors.UnimplementedError, match="'odd' has the type F9"):
        checkpoint.read()
    statistics, comparison = tools.stats(file), tools.diff(file, file)
    assert not statistics.ok and statistics.unexamined == ["odd"]
    assert [(each.name, each.status) for each in comparison.differences] == [
        ("odd", "not examined")
    ]
    assert all("not examined" in each.to_html() for each in (statistics, comparison))
    for command in (["stats", file], ["diff", file, file]):
        status, said = run(*command)
        assert status == 3 and "not examined" in said.splitlines()[-1]
    assert tools.verify(file).without_checksum == ["odd", "w"]


class Nibbles(Codec):
    expansion = 2

    def decode(self, chunk, stored):
        for piece in map(bytes, stored):
            packed = np.frombuffer(piece, np.uint8)
            yield np.stack([packed & 15, packed >> 4], axis=1).reshape(-1)


class Views(Index):
    """One storage of 64 bytes after the magic number, seen in several ways."""

    crc, shares_bytes = "crc32", True

    def __init__(self, file):
        data, self.files = bytes(range(64)), [file]
        whole = (Checksum(4, 64, zlib.crc32(data)),)
        blocks = tuple(
            Checksum(4 + at, 16, zlib.crc32(data[at : at + 16])) for at in range(0, 64, 16)
        )
        layouts = {
            "blocks": ((64,), 4, 64, {"checksums": blocks}),
            "middle": ((8,), 20, 8, {"checksums": whole}),
            "transposed": ((8, 8), 4, 64, {"checksums": whole, "strides": (1, 8)}),
            "expanded": ((3, 4), 4, 4, {"strides": (0, 1)}),
            "nibbles": ((4,), 22, 2, {"codec": Nibbles()}),
            "sparse": ((2,), 0, 0, {}),
        }
        self.specs = {n: Spec(dtype_named("uint8"), each[0]) for n, each in layouts.items()}
        self._chunks = {
            name: Chunk(name, self.specs[name], file, offset, size, **more)
            for name, (_, offset, size, more) in layouts.items()
        }

    def chunks(self, name):
        if name == "sparse":
            raise errors.UnimplementedError("it is sparse")
        return [self._chunks[name]]

    def optimizer_state(self):
        return ["sparse", "middle"]


class ViewsFormat(Format):
    name = "views"

    def detect(self, probe):
        return Match(probe) if probe.head.startswith(b"VIEW") else None

    def open(self, match):
        return Views(match.probe.name)


STORAGE = np.arange(64, dtype=np.uint8)
VIEWS = {
    "blocks": STORAGE,
    "middle": STORAGE[16:24],
    "transposed": STORAGE.reshape(8, 8).T,
    "expanded": np.broadcast_to(STORAGE[:4], (3, 4)),
    "nibbles": np.uint8([2, 1, 3, 1]),
}


@pytest.fixture
def views_file(tmp_path):
    (tmp_path / "m").write_bytes(b"VIEW" + STORAGE.tobytes())
    return tmp_path / "m"


@pytest.fixture
def views(views_file, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    tv.register_format(ViewsFormat)
    return views_file


def test_a_registered_format_gets_views_codecs_and_the_tools(views, tmp_path):
    checkpoint = tv.load_checkpoint(views)
    arrays = checkpoint.read(VIEWS)
    for name, expected in VIEWS.items():
        assert_same(arrays[name], expected)
        assert_same(checkpoint[name][1:], expected[1:])
        assert arrays[name].flags.c_contiguous and arrays[name].flags.writeable
    result = tools.verify(views)
    assert [(each.kind, each.tensor) for each in result.damage] == [("not examined", "sparse")]
    assert result.without_checksum == ["expanded", "nibbles"]
    assert tools.edit(views, tmp_path / "out", strip_optimizer=True).dropped == ["middle", "sparse"]
    assert_same(tv.load_variable(tmp_path / "out", "transposed"), VIEWS["transposed"])


def test_checksums_of_blocks_and_of_shared_storage(views):
    crafting.flip(views, 4 + 40)
    checkpoint = tv.load_checkpoint(views)
    assert_same(checkpoint["blocks"][:32], STORAGE[:32])
    for name, index in [("blocks", np.s_[30:50]), *((name, np.s_[:]) for name in list(VIEWS)[:3])]:
        with pytest.raises(errors.DataLossError, match=f"'{name}'.* fails its checksum"):
            checkpoint[name][index]


@pytest.mark.slow
def test_a_registered_format_travels_to_a_worker(views):
    checkpoint = tv.load_checkpoint(views)
    for job in (
        lambda pool: pool.submit(np.asarray, checkpoint["middle"]).result().max(),
        lambda pool: tools.stats(views, include="middle", executor=pool).tensors[0].max,
    ):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            assert job(pool) == 23


def test_a_plugin_file_may_register_only_a_format(views_file, tmp_path):
    (plugin := tmp_path / "views.py").write_text(
        f"import tensorvfs, {__name__} as here\ntensorvfs.register_format(here.ViewsFormat)"
    )
    command = [sys.executable, "-m", "tensorvfs", "--plugin", plugin, "ckpt", "ls", views_file]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=PROJECT)
    assert "(views, 1 shard)" in ran.stdout, ran.stderr


def test_a_format_is_validated_when_it_is_registered(views):
    with pytest.raises(errors.AlreadyExistsError, match="replace=True"):
        tv.register_format(ViewsFormat)
    tv.register_format(ViewsFormat(), replace=True)
    with pytest.raises(errors.AlreadyExistsError, match="built in"):
        tv.register_format(type("Npz", (ViewsFormat,), {"name": "npz"}))
    for wrong in (object(), Format, type("Loose", (ViewsFormat,), {"suffixes": ".v"})):
        with pytest.raises(errors.InvalidArgumentError):
            tv.register_format(wrong)


def test_an_installed_format_is_found_beside_a_broken_one(
    views_file, tmp_path, monkeypatch, request
):
    (package := tmp_path / "views-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: views\nVersion: 1.0\n")
    points = f"[tensorvfs.formats]\nbroken = nowhere:Format\nviews = {__name__}:ViewsFormat\n"
    (package / "entry_points.txt").write_text(points)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    registry._installed.cache_clear()
    request.addfinalizer(registry._installed.cache_clear)
    with pytest.warns(UserWarning, match="cannot load the format nowhere:Format"):
        assert tv.load_checkpoint(views_file).format == "views"


@pytest.mark.parametrize(
    ("place", "message"), [(33, "lists 1 of its 2 members"), (46, "has another name")]
)
def test_a_flipped_bit_in_a_zip_directory_drops_and_renames_no_array(tmp_path, place, message):
    np.savez(path := tmp_path / "arrays.npz", a=CUBE, b=CUBE)
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\1\2") + place] ^= 4
    path.write_bytes(content)
    with pytest.raises(errors.DataLossError, match=message):
        tv.load_checkpoint(path)
