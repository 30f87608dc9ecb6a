import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.stored.write_nonce_v1 import FOLDER, TENSORS


def assert_reads(read):
    assert all(read(name).tolist() == value.tolist() for name, value in TENSORS.items())


def test_it_opens():
    assert (FOLDER / "model.data-00000-of-00003").stat().st_size == TENSORS["weights"].nbytes + 8
    assert_reads(tv.load_checkpoint(FOLDER / "model").get_tensor)
    assert tools.verify(FOLDER / "model").ok


def test_tensorflow_reads_it(tf):
    assert_reads(tf.train.load_checkpoint(str(FOLDER / "model")).get_tensor)
