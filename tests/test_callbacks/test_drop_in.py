"""The callbacks in projects that write their SW loss themselves."""

import copy
import io
from functools import partial

import lightning.pytorch
import ot
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from support import embedded, on_ranks, pot_w2, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.functional import conv1d, linear, mse_loss, normalize
from torch.utils.data import DataLoader

from sw_lightning import SlicedWassersteinLoss, essf, sliced_wasserstein
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback, SamplePictures

DIM, SLICES = 24, 64


def theta():
    return normalize(torch.randn(SLICES, DIM))


def gaps(x, y):
    directions = theta()
    return (x @ directions.T).sort(0).values - (y @ directions.T).sort(0).values


def with_directions(loss):
    return lambda x, y: loss(x, y, theta())


def pot(x, y, **settings):
    return ot.sliced_wasserstein_distance(x, y, projections=theta().T, **settings)


def joined(x, y, t):
    a, b = (t @ torch.cat([x, y]).T).chunk(2, dim=1)
    return mse_loss(a.sort().values, b.sort().values)


def by_argsort(x, y, t):
    a, b = linear(x, t).T.contiguous(), linear(y, t).T.contiguous()
    return (a.gather(1, a.detach().argsort()) - b.gather(1, b.argsort())).square().sum() / 1000


LOSSES = {
    "ours": (sliced_wasserstein, 2, False),
    "ours, portable": (partial(sliced_wasserstein, p=3, root=True, backend="portable"), 3, True),
    "ours, a batch": (lambda x, y: sliced_wasserstein(x.view(2, -1, DIM), y.view(2, -1, DIM)).mean(), 2, False),
    "pot": (pot, 2, True),
    "pot, squared, unequal": (lambda x, y: pot(x[:41], y) ** 2, 2, False),
    "pot, p = 3": (partial(pot, p=3), 3, True),
    "absolute": (lambda x, y: gaps(x, y).abs().mean(), 1, False),
    "fourth power": (lambda x, y: 0.3 * gaps(x, y).pow(4).mean(), 4, False),
    "a root for each slice": (lambda x, y: gaps(x, y).square().mean(0).sqrt().mean(), 2, True),
    "joined": (with_directions(joined), 2, False),
    "argsort": (with_directions(by_argsort), 2, False),
    "einsum, a batch": (
        with_directions(
            lambda x, y, t: mse_loss(*(torch.einsum("bnd,ld->bln", c.view(2, -1, DIM), t).sort()[0] for c in (x, y)))
        ),
        2,
        False,
    ),
    "convolution": (
        with_directions(lambda x, y, t: mse_loss(*(conv1d(c.T[None], t[..., None]).sort()[0] for c in (x, y)))),
        2,
        False,
    ),
}


def project(loss, lr=1e-3, package=lightning.pytorch, optimizer=torch.optim.SGD, other=0.0):
    class Project(package.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, DIM))
            self.sw = loss

        def training_step(self, batch, index):
            made = self.net(torch.randn(len(batch), 4))
            return self.sw(made, batch) + other * made.square().mean() if other else self.sw(made, batch)

        def configure_optimizers(self):
            return optimizer(self.parameters(), lr)

    return Project()


def fit(model, *callbacks, steps=1, package=lightning.pytorch, **settings):
    """Return how far each parameter moved."""
    torch.manual_seed(1)
    rows, before = embedded(640, 3, DIM), nn.utils.parameters_to_vector(model.parameters()).detach()
    model.rows = rows
    torch.manual_seed(2 + (dist.get_rank() if dist.is_initialized() else 0))
    trainer(package, max_steps=steps, callbacks=list(callbacks), **settings).fit(model, DataLoader(rows, 64))
    return nn.utils.parameters_to_vector(model.parameters()).detach() - before


def distance(model):
    made = model.net(torch.randn(2000, 4, generator=torch.Generator().manual_seed(0))).detach()
    return sliced_wasserstein(made, model.rows, num_slices=500, root=True, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("loss", "p", "root"), LOSSES.values(), ids=LOSSES)
def test_the_term_is_found_and_the_update_is_multiplied(loss, p, root):
    plain, raised = fit(project(loss)), fit(project(loss), callback := ESSFCallback())
    assert (callback.ambient_dim, callback.p, callback.root) == (DIM, p, root) and 2.5 < callback.effective_dim < 3.6
    assert callback.multiplier == pytest.approx(essf(DIM, callback.effective_dim, p) ** (-1 / p if root else -1))
    assert (raised @ plain / plain.square().sum()).item() == pytest.approx(callback.multiplier, rel=0.02)


@pytest.mark.parametrize("name", ["ours", "pot", "joined"])
def test_other_terms_are_left_alone_unless_the_term_is_to_be_weighted(name, messages):
    loss, (_, p, root) = LOSSES[name][0], LOSSES[name]
    assert torch.equal(
        fit(project(loss, other=0.5), bare := ESSFCallback(), steps=3), fit(project(loss, other=0.5), steps=3)
    )
    assert (bare.p, bare.root, bare.multiplier) == (p, root, 1) and any('mode="loss"' in line for line in messages)
    weighted = fit(project(loss, other=0.5), callback := ESSFCallback(mode="loss"), steps=3)
    by_hand = fit(project(lambda x, y: callback.multiplier * loss(x, y), other=0.5), steps=3)
    released = ESSFCallback(mode="loss")
    scaled = fit(project(lambda x, y: released.scale(loss(x, y)), other=0.5), released, steps=3)
    assert callback.multiplier > 2
    torch.testing.assert_close([weighted, scaled], [by_hand] * 2)


@pytest.mark.parametrize("name", ["ours", "pot", "argsort"])
def test_the_limit_follows_the_true_curvature(name):
    """For a linear map and a fixed matching, the Hessian is known."""
    model = project(LOSSES[name][0], lr := 0.5 if name == "pot" else 3.0 if name == "ours" else 0.7)
    model.net = nn.Linear(4, DIM, bias=False)
    nn.init.normal_(model.net.weight, std=0.1)
    start = None

    def note(fitter, module, loss):
        nonlocal start
        start = loss.item()

    model.sw = (lambda x, y: 6 * pot(x, y)) if name == "pot" else model.sw
    fit(model, callback := ESSFCallback(), LambdaCallback(on_before_backward=note))
    slope = {"ours": 1, "argsort": 64 * SLICES / 1000, "pot": 6**2 / (2 * start)}[name]
    slices = 50 if name == "ours" else SLICES
    allowed = 0.7 / (slope * (slices + DIM - 1) / (slices * DIM) * 1.4) / lr  # 1.4 is the noise's top eigenvalue
    assert callback.multiplier == pytest.approx(max(1, allowed), rel=0.35) and callback.multiplier < 6


def test_a_tuned_rate_is_not_made_to_diverge_and_a_low_one_is_helped():
    loss, scores = LOSSES["joined"][0], {}
    for name, lr, callbacks in [
        ("tuned", 3.0, []),
        ("tuned, bare", 3.0, [ESSFCallback()]),
        ("tuned, unlimited", 3.0, [ESSFCallback(limit=False)]),
        ("low", 0.06, []),
        ("low, bare", 0.06, [ESSFCallback()]),
        ("low, auto", 0.06, [ESSFCallback(lr="auto")]),
    ]:
        fit(model := project(loss, lr), *callbacks, steps=150)
        scores[name] = distance(model).nan_to_num(torch.inf)
    assert scores["tuned, bare"] < 1.3 * scores["tuned"] and scores["tuned, unlimited"] > 10 * scores["tuned"]
    assert scores["low, bare"] < 0.7 * scores["low"] and scores["low, auto"] < 1.1 * scores["tuned"]


def test_a_raised_rate_that_diverges_is_undone_and_given_up(messages):
    model = project(lambda x, y: LOSSES["joined"][0](x, y) * (30 if model.global_step > 12 else 1), 0.15)
    fit(model, callback := ESSFCallback(), steps=100)
    assert callback.multiplier == 1 and distance(model) < 0.1 and any("as you set it" in line for line in messages)


def test_of_two_optimisers_only_the_one_that_sw_drives_is_changed():
    class Adaptation(lightning.pytorch.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.automatic_optimization, self.net, self.head = False, nn.Linear(4, DIM), nn.Linear(DIM, 1)

        def training_step(self, batch, index):
            losses = self.head(batch).square().mean(), pot(self.net(torch.randn(64, 4)), batch)
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 1e-3) for part in (self.head, self.net)]

    plain, raised = fit(Adaptation(), steps=20), fit(Adaptation(), callback := ESSFCallback(), steps=20)
    assert torch.equal(plain[-DIM - 1 :], raised[-DIM - 1 :]) and callback.multiplier > 2
    assert raised[:-25].norm() / plain[:-25].norm() == pytest.approx(0.1 + 0.9 * callback.multiplier, rel=0.05)


@pytest.mark.parametrize("setting", ["bf16", "scaler", "accumulation", "compile", "other name", "wrapper"])
def test_the_limited_multiplier_is_the_same_in_any_set_up(setting):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            self.inner = torch.optim.SGD(parameters, lr)
            self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, {}
            self.step, self.zero_grad = self.inner.step, self.inner.zero_grad

    fit(project(LOSSES["joined"][0], 1.0), usual := ESSFCallback())
    package = pytorch_lightning if setting == "other name" else lightning.pytorch
    model = project(LOSSES["joined"][0], 1.0, package, Wrapper if setting == "wrapper" else torch.optim.SGD)
    settings = {
        "bf16": {"precision": "bf16-mixed"},
        "scaler": {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))]},
        "accumulation": {"accumulate_grad_batches": 2},
    }.get(setting, {})
    fit(
        torch.compile(model, backend="aot_eager") if setting == "compile" else model,
        callback := ESSFCallback(),
        package=package,
        **settings,
    )
    assert 1 < usual.multiplier < 6 and callback.multiplier == pytest.approx(usual.multiplier, rel=0.25)


def test_a_loss_with_no_second_derivative_trains_as_it_did(messages):
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, rows: rows.clone())
        backward = staticmethod(lambda ctx, gradient: torch.from_numpy(gradient.numpy()))

    def loss(x, y):
        return sliced_wasserstein(Once.apply(x), y)

    assert torch.equal(fit(project(loss), ESSFCallback(), steps=2), fit(project(loss), steps=2))
    assert any("curvature could not be measured" in line for line in messages)


def ranks_own_rows():
    model, callback, monitor = project(pot, 0.5), ESSFCallback(), DistanceMonitor()
    moved = fit(model, callback, monitor, steps=12)
    return moved, callback.multiplier, model.trainer.callback_metrics["w2"].item()


def test_ranks_agree_on_the_multiplier_and_the_logged_distance():
    first, second = on_ranks(ranks_own_rows, 2)
    assert torch.equal(first[0], second[0]) and first[1:] == second[1:] and first[1] > 1


@pytest.mark.parametrize("mode", [None, "loss"])
def test_a_copied_model_carries_no_hook(mode):
    model, copies = project(SlicedWassersteinLoss()), []
    model.essf = ESSFCallback(mode=mode)

    def save(*_):
        torch.save([model.sw, model.essf], io.BytesIO())
        copies.append(copy.deepcopy(model))

    fit(model, model.essf, LambdaCallback(on_train_batch_start=save), steps=2)
    x, y, directions = torch.randn(9, DIM, requires_grad=True), torch.randn(9, DIM), theta()
    assert copies[1].sw(x, y, directions=directions) == sliced_wasserstein(x, y, directions=directions)


def test_the_monitors_find_the_clouds_and_leave_training_alone():
    seen = []

    def loss(x, y):
        seen.append((x.detach(), y))
        return pot(x, y)

    model, logger = project(loss, 0.5), TensorBoardLogger("logs", "", "")
    moved = fit(model, DistanceMonitor(), SamplePictures(), ESSFCallback(), steps=20, logger=logger)
    last = [torch.cat(side) for side in zip(*seen[-4:], strict=True)]
    assert model.trainer.callback_metrics["w2"].item() == pytest.approx(pot_w2(*last), rel=1e-4)
    assert model.trainer.callback_metrics["w2_start"].item() == pytest.approx(pot_w2(*seen[0]), rel=1e-4)
    assert "samples/clouds" in EventAccumulator("logs").Reload().Tags()["images"]
    assert torch.equal(moved, fit(project(pot, 0.5), ESSFCallback(), steps=20))


def test_a_monitor_takes_a_function_and_a_path():
    torch.save(target := torch.randn(50, DIM), "target.pt")
    noise, model = torch.randn(50, 4), project(pot)
    monitor = DistanceMonitor(target="target.pt", samples=lambda module: module.net(noise))
    fit(model, monitor, ModelCheckpoint("best", monitor="w2"), steps=10, enable_checkpointing=True)
    assert model.trainer.checkpoint_callback.best_model_score.item() == pytest.approx(pot_w2(model.net(noise), target))
