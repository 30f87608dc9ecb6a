"""A Trainer resumes from the last whole step, whatever a killed upload has left."""

import numpy as np
import pytest

import tensorvfs as tv
from tests.stored.write_trainer_v1 import FOLDER, WEIGHT


@pytest.mark.slow
def test_the_stand_in_is_the_latest():
    pytest.importorskip("transformers")
    from tensorvfs.runtime.huggingface import Checkpoints

    np.testing.assert_array_equal(tv.load_variable(Checkpoints(FOLDER).latest(), "w"), WEIGHT * 2)
