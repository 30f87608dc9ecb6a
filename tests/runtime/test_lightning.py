"""Lightning keeps its checkpoints and logs on any scheme, through ``tvfs://``."""

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tests.files.support import hooked

torch, lightning = pytest.importorskip("torch"), pytest.importorskip("lightning")

from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.loggers import CSVLogger  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def training_step(self, x):
        self.log("score", float(-abs(self.current_epoch - 1)))
        return (self.linear(x) - x.flip(1)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def through_fsspec(uri):
    scheme, _, rest = uri.rpartition("://")
    return f"tvfs://{scheme or 'file'}/{rest.lstrip('/')}"


def fit(run, epochs, **options):
    torch.manual_seed(0)
    model, data = Model(), torch.utils.data.DataLoader(torch.randn(4, 4), 2)
    best = ModelCheckpoint(f"{run}/steps", "{epoch}", monitor="score", mode="max")
    last = ModelCheckpoint(f"{run}/steps", "latest-{epoch}", save_last=True)
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[best, last],
        logger=CSVLogger(run, "logs"),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, data, **options)
    return model.linear.weight, best.best_model_path


@pytest.mark.sweep(1)
def test_a_run_is_saved_pruned_and_resumed(root, tmp_path):
    run = through_fsspec(root)
    fit(run, 2)
    weight, best = fit(run, 4, ckpt_path=f"{run}/steps/last.ckpt")
    expected, local_best = fit(tmp_path / "whole", 4)
    assert torch.equal(weight, expected)
    names = sorted(tv.gfile.listdir(f"{root}/steps"))
    assert names == ["epoch=1.ckpt", "last.ckpt", "latest-epoch=3.ckpt"]
    weight = Model.load_from_checkpoint(local_best).linear.weight
    assert torch.equal(Model.load_from_checkpoint(best).linear.weight, weight)
    with tv.load_checkpoint(f"{root}/steps/epoch=1.ckpt") as checkpoint:
        assert checkpoint["state_dict/linear.weight"].numpy().tolist() == weight.tolist()
    with tv.open(f"{root}/logs/version_1/metrics.csv") as log:
        assert [line.strip().split(",")[0] for line in log] == ["epoch", "2", "2", "3", "3"]


def test_a_failed_save_is_raised_and_leaves_the_last_checkpoint(memory_root):
    def hook(operation, path):
        if is_full and operation == "append" and "last.ckpt" in path:
            raise errors.ResourceExhaustedError("the quota is used up")

    with hooked(hook) as through:
        run, is_full = through_fsspec(through(memory_root)), False
        weight, _ = fit(run, 1)
        is_full = True
        with pytest.raises(errors.OpError, match=r"last\.ckpt"):
            fit(run, 2, ckpt_path=f"{run}/steps/last.ckpt")
        assert torch.equal(
            Model.load_from_checkpoint(f"{run}/steps/last.ckpt").linear.weight, weight
        )
