"""Whatever trains without the callbacks trains with them, and the readouts say what happens."""

import math

import lightning.pytorch
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from support import embedded, on_ranks, trainer
from torch import nn
from torch.nn.functional import normalize, scaled_dot_product_attention
from torch.optim import SGD, Adam
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

from sw_lightning import sliced_wasserstein
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback

N, DIM = 64, 12
NORMAL = torch.special.ndtri((torch.arange(N) + 0.5) / N)[:, None]


class Project(lightning.pytorch.LightningModule):
    def __init__(self, loss=sliced_wasserstein, optimizer=None, layer=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 16), nn.Linear(16, DIM)
        self.term, self.layer, self.rates = loss, layer, []
        self.configure_optimizers = lambda: (optimizer or (lambda model: SGD(model.parameters(), 0.01)))(self)

    def training_step(self, batch):
        torch.manual_seed(self.global_step + 100 * self.global_rank)
        real = batch["long"] if isinstance(batch, dict) else batch
        self.log("level", 1.0, batch_size=1)
        return self.term(self.last(self.layer(self.first(3 + torch.randn(len(real), 4)))), real)

    def optimizer_step(self, *args, **kwargs):
        before = self.last.weight.detach().clone()
        super().optimizer_step(*args, **kwargs)
        self.rates.append(((self.last.weight - before).norm() / self.last.weight.grad.norm()).item())


def fit(model, *callbacks, steps=3, rows=N, loader=None, resume=None, **settings):
    torch.manual_seed(1)
    loader = DataLoader(embedded(4 * rows, 3, DIM), rows) if loader is None else loader
    trainer(max_steps=steps, callbacks=list(callbacks), **settings).fit(model, loader, ckpt_path=resume)
    return model


def theta():
    return normalize(torch.randn(DIM, 50), dim=0)


def sorted_pair(loss):
    return lambda x, y: loss(*((rows @ t).sort(0).values for t in [theta()] for rows in (x, y)))


FOUND = {
    "topk": lambda x, y: (
        torch.sub(*((rows @ t).topk(N, 0).values for t in [theta()] for rows in (x, y))).square().mean()
    ),
    "one sort of both": lambda x, y: (
        (torch.cat([x, y]) @ theta()).view(2, N, -1).sort(1).values.diff(dim=0).square().mean()
    ),
    "quantiles": lambda x, y: ((x @ theta()).sort(0).values - NORMAL).square().mean(),
}
NO_TERMS = {
    "the worst few": sorted_pair(lambda a, b: (a[-6:].mean() - b[-6:].mean()).abs()),
    "one cloud's tail": lambda x, y: (x @ theta()).sort(0).values[-6:].mean(),
    "distance from a constant": lambda x, y: ((x @ theta()).sort(0).values - 1).square().mean(),
    "the top few": lambda x, y: (
        torch.sub(*((rows @ t).topk(5, 0).values for t in [theta()] for rows in (x, y))).square().mean()
    ),
    "sorted logits": lambda x, y: (
        torch.sub(*((rows @ t).sort(1).values for t in [theta()] for rows in (x, y))).square().mean()
    ),
    "a sum of two": lambda x, y: sorted_pair(lambda a, b: a.mean() + b.mean())(x + 9, x - 9),
}


@pytest.mark.parametrize("name", FOUND)
def test_other_ways_to_write_sw_are_found(name):
    plain, raised = fit(Project(FOUND[name]), steps=1), fit(Project(FOUND[name]), callback := ESSFCallback(), steps=1)
    assert (callback.ambient_dim, callback.p, callback.root) == (DIM, 2, False)
    assert callback.effective_dim == pytest.approx(DIM if name == "quantiles" else 3, rel=0.2)
    assert raised.rates[0] == pytest.approx(plain.rates[0] * callback.multiplier, rel=0.01)


@pytest.mark.parametrize("name", NO_TERMS)
def test_a_sort_that_compares_no_two_clouds_changes_nothing(name, messages):
    assert fit(Project(NO_TERMS[name]), ESSFCallback()).rates == fit(Project(NO_TERMS[name])).rates
    assert any("found no SW term" in line and "limit=False" not in line for line in messages)


def test_curvature_is_measured_through_fused_attention_and_not_past_a_cut():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, rows: rows.clone())
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, slope: slope))

    def rate(layer):
        return fit(Project(layer=lambda h: layer(h.view(-1, 1, 4, 4)).flatten(1)), ESSFCallback(lr="auto")).rates[-1]

    plain = rate(lambda h: (h @ h.mT / 2).softmax(-1) @ h)
    assert rate(lambda h: scaled_dot_product_attention(h, h, h)) == pytest.approx(plain, rel=0.05)
    assert rate(Once.apply) == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(("scale", "is_discounted"), [(0.01, True), (100.0, False)])
def test_curvature_before_a_batch_norm_is_discounted_only_where_it_starves_the_rest(scale, is_discounted):
    def rate(layer):
        project = Project(layer=layer)
        project.first.weight.data *= scale
        return fit(project, ESSFCallback(lr="auto"), steps=1).rates[0]

    by_hand = rate(lambda h: (h - h.mean(0)) / (h.var(0, correction=0) + 1e-5).sqrt())
    ratio = rate(lambda h: nn.functional.batch_norm(h, None, None, training=True)) / by_hand
    assert ratio == pytest.approx(16 if is_discounted else 1, rel=0.15)


@pytest.mark.parametrize("lr", [None, "auto"])
def test_a_frozen_group_and_a_maximised_loss_get_the_plain_rate(lr):
    def frozen(model):
        return SGD(
            [{"params": [model.last.bias], "lr": 0.0}, {"params": [*model.first.parameters(), model.last.weight]}], 0.01
        )

    plain, still = fit(Project(), ESSFCallback(lr=lr)), fit(Project(optimizer=frozen), ESSFCallback(lr=lr))
    negated = Project(
        lambda x, y: -sliced_wasserstein(x, y), lambda model: SGD(model.parameters(), 0.01, maximize=True)
    )
    assert fit(negated, ESSFCallback(lr=lr)).rates == pytest.approx(plain.rates, rel=0.01)
    assert still.rates == pytest.approx(plain.rates, rel=0.3) and torch.equal(still.last.bias, Project().last.bias)


def both(optimizer):
    return [schedulers.ConstantLR(optimizer, 0.5, 3), schedulers.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "ChainedScheduler": lambda optimizer: (both(optimizer), optimizer),
    "ConstantLR": lambda optimizer: (optimizer, 0.5, 10),
    "CosineAnnealingLR": lambda optimizer: (optimizer, 16),
    "CosineAnnealingWarmRestarts": lambda optimizer: (optimizer, 5),
    "CyclicLR": lambda optimizer: (optimizer, 1e-4, 0.01, 3, None, "triangular", 1.0, None, "cycle", False),
    "ExponentialLR": lambda optimizer: (optimizer, 0.9),
    "LambdaLR": lambda optimizer: (optimizer, lambda step: min(1, step / 3)),
    "LinearLR": lambda optimizer: (optimizer, 0.1, 1, 10),
    "MultiStepLR": lambda optimizer: (optimizer, [3, 10]),
    "MultiplicativeLR": lambda optimizer: (optimizer, lambda step: 0.9),
    "OneCycleLR": lambda optimizer: (optimizer, 0.01, 17, None, None, 0.3, "cos", False),
    "PolynomialLR": lambda optimizer: (optimizer, 20),
    "ReduceLROnPlateau": lambda optimizer: (optimizer, "min", 0.7, 1),
    "SequentialLR": lambda optimizer: (optimizer, both(optimizer), [3]),
    "StepLR": lambda optimizer: (optimizer, 3, 0.5),
}


def test_those_are_all_the_schedulers():
    assert {*schedulers.__all__} - {"LRScheduler"} == {*SCHEDULERS}


@pytest.mark.parametrize("lr", [None, "auto"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_resumed_run_goes_on_at_the_unbroken_runs_rate(name, lr, tmp_path):
    def scheduled(model):
        scheduler = getattr(schedulers, name)(*SCHEDULERS[name](optimizer := SGD(model.parameters(), 0.01)))
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "monitor": "level"}]

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    unbroken = fit(Project(optimizer=scheduled), ESSFCallback(lr=lr), saver, steps=16, enable_checkpointing=True)
    resumed = fit(Project(optimizer=scheduled), ESSFCallback(lr=lr), steps=16, resume=tmp_path / "step=8.ckpt")
    assert resumed.rates == pytest.approx(unbroken.rates[8:], rel=1e-3, abs=1e-7, nan_ok=True)


@pytest.mark.parametrize("samples", ["short", lambda batch: 2 * batch["short"]])
def test_samples_may_name_a_loader_that_runs_out(samples):
    loader = CombinedLoader(
        {"long": DataLoader(embedded(6 * N, 3, DIM), N), "short": DataLoader(embedded(N, 3, DIM), N)}, "max_size"
    )
    assert len(fit(Project(), callback := ESSFCallback(samples=samples, interval=2), steps=6, loader=loader).rates) == 6
    assert callback.effective_dim == pytest.approx(3, rel=0.2)


def with_a_static_graph():
    model = fit(
        Project(FOUND["topk"]),
        callback := ESSFCallback(),
        DistanceMonitor(),
        steps=6,
        strategy=DDPStrategy(static_graph=True),
    )
    return model.state_dict(), callback.multiplier


def test_ranks_stay_equal_with_a_static_graph():
    first, second = on_ranks(with_a_static_graph, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[1] > 1


def adam(model):
    return Adam(model.parameters(), 1e-9)


@pytest.mark.parametrize("term", [sliced_wasserstein, FOUND["topk"]])
def test_the_gradients_share_and_angle_are_those_found_by_hand(term):
    def gradient(loss):
        return torch.cat([weight.grad.flatten() for weight in fit(Project(loss, adam), steps=1).parameters()])

    own, other = gradient(lambda x, y: 3 * term(x, y)), gradient(lambda x, y: (x - 1).square().mean())
    fit(Project(lambda x, y: 3 * term(x, y) + (x - 1).square().mean(), adam), callback := ESSFCallback(), steps=1)
    assert callback.readouts["gradient_share"] == pytest.approx(
        (own.norm() / (own.norm() + other.norm())).item(), rel=1e-3
    )
    assert callback.readouts["angle"] == pytest.approx(
        math.degrees(torch.cosine_similarity(own, other, 0).acos()), abs=0.1
    )


def test_the_advice_follows_the_noise_and_the_floor(messages):
    def read(loss, rows):
        messages.clear()
        fit(Project(loss, adam), callback := ESSFCallback(interval=50), steps=101, rows=rows)
        return callback.readouts, "".join(line for line in messages if "ended at" in line)

    far, said = read(lambda x, y: sliced_wasserstein(x, y, num_slices=4), 256)
    assert far["slice_noise_over_rows"] > 3 and far["over_floor"] > 5 and "more slices" in said
    near, said = read(
        lambda x, y: sliced_wasserstein(1e-3 * x + torch.randn_like(x), torch.randn_like(x), num_slices=200), 32
    )
    assert near["slice_noise_over_rows"] < 0.5 and 0.6 < near["over_floor"] < 1.5 and "larger batch" in said
