import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tests.stored.write_state_v1 import assert_same_tree

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
nn, schedulers = torch.nn, torch.optim.lr_scheduler


def test_the_state_dicts_of_a_model_an_optimizer_and_schedulers(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(
        memory_format=torch.channels_last
    )
    optimizer = torch.optim.Adam(model.parameters())
    steps = schedulers.MultiStepLR(optimizer, [3, 5]), schedulers.LambdaLR(optimizer, lambda n: 1)
    others = [
        schedulers.SequentialLR(optimizer, list(steps), [2]),
        schedulers.ReduceLROnPlateau(optimizer),
        schedulers.OneCycleLR(optimizer, 0.1, 10),
    ]
    model(torch.ones(2, 2, 3, 3)).sum().backward()
    optimizer.step()
    state = [each.state_dict() for each in (model, optimizer, *others)] + [torch.get_rng_state()]
    assert_same_tree(tv.load_state(tv.save_state(tmp_path / "s", state)), state)
    assert {"0/0.weight", "1/state/0/exp_avg"} < set(tv.load_checkpoint(tmp_path / "s"))


def test_tied_weights(tmp_path):
    weight = nn.Parameter(torch.rand(3, 2).bfloat16())
    state = [weight, weight, weight.detach(), weight.detach().T, torch.empty(0), torch.empty(0)]
    assert_same_tree(back := tv.load_state(tv.save_state(tmp_path / "s", state)), state)
    assert set(tv.load_checkpoint(tmp_path / "s")) == {"0", "4", "5", "_TENSORVFS_STATE"}
    assert back[0] is back[1] and len({each.data_ptr() for each in back[:4]}) == 1


def test_a_template_chooses_the_framework(tmp_path):
    tv.save_state(tmp_path / "s", [np.ones(2, "f4"), torch.ones(2), 3])
    like = [nn.Parameter(torch.empty(2, device="meta")), np.empty(2), torch.tensor(0)]
    expected = [nn.Parameter(torch.ones(2)), np.ones(2, "f4"), torch.tensor(3)]
    assert_same_tree(tv.load_state(tmp_path / "s", like), expected)


def test_what_is_refused(tmp_path):
    refused = {
        "state_dict": nn.ReLU(),
        "sparse": torch.ones(2).to_sparse(),
        "meta": torch.ones(2, device="meta"),
    }
    for cause, value in refused.items():
        with pytest.raises(errors.InvalidArgumentError, match=f"'w'.*{cause}"):
            tv.save_state(tmp_path / "s", {"w": value})


def test_what_a_tensor_cannot_hold_is_a_mismatch(tmp_path):
    prefix = tv.save_state(tmp_path / "s", [np.array(["a"]), torch.arange(2), "text"])
    with pytest.raises(errors.InvalidArgumentError, match="of another kind: 0, 1, 2"):
        tv.load_state(prefix, [torch.ones(1), nn.Parameter(torch.ones(2)), torch.ones(())])


def test_a_lazy_parameter_is_refused_by_its_path(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="'weight' cannot be saved"):
        tv.save_state(tmp_path / "s", nn.LazyLinear(2).state_dict())


def test_tensors_that_have_no_address_are_not_taken_for_tied(tmp_path):
    """PyTorch's lazy device stands in for XLA's: the ``data_ptr`` of all their tensors is 0."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    one, two = (torch.full((3,), value).to("lazy") for value in (1.0, 2.0))
    state = {"one": one, "two": two, "tail of one": one[1:], "tail of two": two[1:], "tied": one}
    loaded = tv.load_state(tv.save_state(tmp_path / "state", state))
    assert [each[0].item() for each in loaded.values()] == [1, 2, 1, 2, 1]
    assert loaded["tied"].data_ptr() == loaded["one"].data_ptr()
