"""What the callback finds out in a project that knows nothing of it."""

import re
from importlib import import_module

import lightning.pytorch
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from support import embedded, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from sw_lightning import SlicedWassersteinLoss, Slicer, essf
from sw_lightning.callbacks import ESSFCallback


def fit(callback, batches, package=lightning.pytorch, optimizers=(torch.optim.SGD,), losses=(), **settings):
    """Return how far a parameter moved whose gradient is 1 and whose rate is 1."""

    class Foreign(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.losses = torch.nn.Parameter(torch.zeros(())), torch.nn.ModuleList(losses)
            self.automatic_optimization = len(optimizers) == 1

        def training_step(self, batch, index):
            unused = sum(0 * loss(torch.randn_like(batch) + self.weight.nan_to_num(), batch) for loss in self.losses)
            return unused + (callback.scale(self.weight) if callback.mode == "loss" else self.weight + 0)

        def configure_optimizers(self):
            return [optimizer(self.parameters(), lr=1.0) for optimizer in optimizers]

    model = Foreign()
    trainer(package, max_epochs=1, callbacks=[callback], **settings).fit(model, DataLoader(batches, batch_size=None))
    return -model.weight.item()


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("form", ["tensor", "tuple", "dict", "images", "shifted pair"])
def test_samples_are_read_from_any_batch(package, form, messages):
    rows, labels = embedded(256, 4, 48), torch.arange(256)
    batch = {
        "tensor": rows,
        "tuple": (rows, labels),
        "dict": {"label": labels, "image": rows, "name": "a"},
        "images": (rows.view(-1, 3, 4, 4), labels[:, None]),
        "shifted pair": (rows, rows + 100),
    }[form]
    assert fit(ESSFCallback(limit=False), [batch] * 2, import_module(package)) == pytest.approx(2 * 12, rel=0.05)
    assert len({line for line in messages if line.startswith("ESSFCallback: k =")}) == 1


def test_an_ambiguous_choice_names_the_argument_that_settles_it():
    rows, two_losses = embedded(256, 4, 48), [SlicedWassersteinLoss(), SlicedWassersteinLoss(root=True)]
    batch = {"noise": torch.randn(256, 7), "real": rows}
    with pytest.raises(ValueError, match="samples="):
        fit(ESSFCallback(limit=False), [batch])
    for samples in ("real", lambda batch: batch["real"]):
        assert fit(ESSFCallback(samples=samples), [batch]) == pytest.approx(12, rel=0.05)
    for chosen, factor in ((None, 12**0.5), ("losses.0", 12), ("losses.1", 12**0.5)):
        assert fit(ESSFCallback(loss=chosen, mode="rate"), [rows], losses=two_losses) == pytest.approx(factor, rel=0.05)
    with pytest.raises(ValueError, match="optimizer=0"):
        fit(ESSFCallback(limit=False), [rows], optimizers=[torch.optim.SGD] * 2)


def test_given_dimensions_order_and_root():
    assert fit(ESSFCallback(2, 100, p=3, root=True), ["no tensor"]) == pytest.approx(essf(100, 2, 3) ** (-1 / 3))
    assert fit(ESSFCallback(2, mode="loss"), [torch.randn(9, 10)]) == pytest.approx(5)


def test_estimates_are_smoothed_refreshed_on_an_interval_and_skip_nan():
    batches = [embedded(64, k, 24) for k in (2, 9, 1, 6, 9)]
    batches[2][0, 0] = torch.nan
    callback = ESSFCallback(estimator="rank", interval=2, smoothing=0.5)
    assert fit(callback, batches) == pytest.approx(3 * 12 + 2 * 6)
    assert callback.effective_dim == 4 and callback.multiplier == pytest.approx(6)


def test_adam_is_left_alone_with_one_warning_and_so_is_lbfgs():
    with pytest.warns(UserWarning, match="leaves the rate of Adam alone") as warned:
        assert fit(
            ESSFCallback(limit=False), [embedded(64, 2, 24)] * 3, optimizers=[torch.optim.Adam]
        ) == pytest.approx(3)
    assert sum("Adam" in str(warning.message) for warning in warned) == 1
    assert fit(ESSFCallback(), [embedded(64, 2, 24)], optimizers=[torch.optim.LBFGS]) == pytest.approx(20)


def test_slicers_that_aim_at_the_data_do_not_get_d_over_k():
    class Stated(Slicer):
        def scaling(self, ambient_dim, effective_dim, p):
            return 0.25

    class Aimed(Slicer):
        def directions(self, clouds, num_slices):
            return torch.nn.functional.normalize(clouds.sample(num_slices)[1])

    rows = embedded(256, 4, 48)
    for slicer, expected in (("sw", 12), ("maxsw", 1), (Stated(), 4), (Aimed(), 1)):
        assert fit(ESSFCallback(limit=False), [rows], losses=[SlicedWassersteinLoss(slicer)]) == pytest.approx(
            expected, rel=0.1
        )


def test_tensorboard_gets_the_figures_and_the_spectrum():
    moved = fit(ESSFCallback(limit=False), [embedded(256, 4, 48)], logger=TensorBoardLogger("logs", "", ""))
    events = EventAccumulator("logs").Reload()
    logged = [events.Scalars(f"essf/{name}")[-1].value for name in ("k", "factor", "multiplier", "effective_lr")]
    assert logged == pytest.approx([48 / moved, 1 / moved, moved, moved], rel=1e-5)
    assert events.Tags()["images"] == ["essf/spectrum"]


@pytest.mark.parametrize("batch", [embedded(64, 2, 24), "words", {"a": torch.randn(4, 3), "b": torch.randn(4, 5)}])
def test_with_no_term_and_no_argument_nothing_changes(batch, messages):
    assert fit(callback := ESSFCallback(), [batch] * 2) == 2 and callback.multiplier == 1
    (said,) = {line for line in messages if "ESSFCallback" in line}
    assert "found no SW term" in said and "samples=" in said
    suggested = [float(k) for k in re.findall(r"k = ([\d.]+) of", said)]
    assert suggested == pytest.approx([2] if torch.is_tensor(batch) else [], abs=0.5)
