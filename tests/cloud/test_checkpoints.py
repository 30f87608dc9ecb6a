"""Checkpoints in the cloud: right, under faults too, and in few requests."""

import random

import numpy as np
import pytest

import tensorvfs as tv
from tests.cloud.conftest import everywhere
from tests.servers import proxy
from tests.servers.programs import BUCKET
from tests.support.expected import assert_matches
from tests.support.shared import cases


@pytest.mark.parametrize("store", ["s3", "gcs"])
@pytest.mark.parametrize(("folder", "expected"), cases("v1", "v2"))
@pytest.mark.sweep(8)
def test_the_corpus(folder, expected, store, request):
    root = request.getfixturevalue(f"{store}_root")
    server = request.getfixturevalue(f"{store}_server")
    for file in folder.rglob("*"):
        if file.is_file() and file.name != "expected.json":
            key = f"{root.rpartition('/')[2]}/{file.relative_to(folder).as_posix()}"
            server.put(BUCKET, key, file.read_bytes())
    assert_matches(f"{root}/{expected['open']}", expected)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """20,000 small tensors, and the folder that holds them as ``model``."""
    values = np.random.default_rng(0).standard_normal((20_000, 16, 16), np.float32)
    folder = tmp_path_factory.mktemp("many")
    tensors = {f"layer_{number:05d}/kernel": value for number, value in enumerate(values)}
    tv.save_checkpoint(folder / "model", tensors)
    return values, folder


@pytest.mark.sweep(1)
def test_listing_and_reading_take_few_requests(cloud, many):
    values, folder = many
    for file in folder.iterdir():
        cloud.put(file.name, file.read_bytes())
    tv.metrics.reset()
    with cloud.requests() as listing:
        assert len(tv.list_variables(f"{cloud.uri}/model")) == len(values)
    with cloud.requests() as reading, tv.load_checkpoint(f"{cloud.uri}/model") as checkpoint:
        arrays = checkpoint.read()
    assert np.array_equal(list(arrays.values()), values)
    assert len(listing) <= 3
    assert len(reading) <= 12
    assert tv.metrics.get("requests", cloud.scheme) == len(listing) + len(reading)


@everywhere
@pytest.mark.sweep(1)
def test_saving_and_loading_while_a_tenth_of_the_requests_fail(cloud):
    tensors = {f"t{n}": np.random.default_rng(n).random(20_000 * n) for n in range(12)}
    faults = [proxy.reset, proxy.cut_short, proxy.answer(503, "SlowDown")]
    chance, injected = random.Random(1), []

    def choose(exchange):
        if chance.random() < 0.1:
            injected.append(faults[len(injected) % 3])
            return injected[-1]

    cloud.configure(read_size="96KiB")
    cloud.proxy.choose = choose
    tv.metrics.reset()
    tv.save_checkpoint(f"{cloud.uri}/model", tensors)
    with tv.load_checkpoint(f"{cloud.uri}/model") as checkpoint:
        arrays = checkpoint.read()
    assert all(np.array_equal(arrays[name], tensors[name]) for name in tensors)
    assert set(injected) == set(faults)
    assert 0 < tv.metrics.get("retries", cloud.scheme) <= len(injected)
