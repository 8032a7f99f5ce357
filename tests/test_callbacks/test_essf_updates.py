"""The parameters after several steps, against a loop written by hand."""

import lightning.pytorch
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from support import on_ranks, shard, trainer
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

from sw_lightning import SlicedWassersteinLoss
from sw_lightning.callbacks import ESSFCallback

DIM, RANKS_OF_TARGETS = 8, [1, 4, 2, 8, 3, 2, 5, 1]
SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "multistep": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.8),
    "multiplicative": lambda o: lr_scheduler.MultiplicativeLR(o, lambda _: 0.9),
    "linear": lambda o: lr_scheduler.LinearLR(o),
    "constant": lambda o: lr_scheduler.ConstantLR(o),
    "polynomial": lambda o: lr_scheduler.PolynomialLR(o, 10, 2),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 6, 0.005),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.02, 2),
    "onecycle": lambda o: lr_scheduler.OneCycleLR(o, 0.02, 10),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "chained": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]),
    "sequential": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [3]),
}
SETUPS = {name: {"scheduler": name} for name in SCHEDULERS} | {
    "plain": {},
    "momentum and decay": {"sgd": {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}},
    "clipping": {"clip": 0.1},
    "accumulation": {"accumulate": 2, "scheduler": "exponential"},
    "skipped AMP step": {"amp": True, "scheduler": "exponential"},
    "groups": {"groups": True},
    "group added later": {"late_group": True},
    "tensor rate": {"tensor_rate": True, "scheduler": "exponential"},
    "subclass": {"subclass": True},
    "manual": {"manual": True},
    "root": {"root": True},
    "loss mode": {"mode": "loss"},
}


class ChildSGD(SGD):
    def step(self, closure=None):
        return super().step(closure)


def batches():
    """The target's rank, and so the right multiplier, changes with every batch."""
    generator = torch.Generator().manual_seed(0)
    made = [torch.randn(2, 20, DIM, generator=generator) for _ in RANKS_OF_TARGETS]
    return [(x, y * (torch.arange(DIM) < k)) for (x, y), k in zip(made, RANKS_OF_TARGETS, strict=True)]


def loader():
    return DataLoader([(shard(x), shard(y)) for x, y in batches()], batch_size=None, sampler=range(8))


class Model(lightning.pytorch.LightningModule):
    def __init__(self, **setup):
        super().__init__()
        torch.manual_seed(0)
        self.options, self.lr, self.automatic_optimization = setup, 0.01, not setup.get("manual")
        self.layer, self.loss = nn.Linear(DIM, DIM), SlicedWassersteinLoss(seed=0, root=setup.get("root", False))

    def objective(self, batch, index, sw_factor=1.0):
        with torch.autocast("cpu", enabled=False):
            value = sw_factor * self.loss(self.layer(batch[0]), batch[1]) + 0.1 * self.layer.weight.square().sum()
        return value * torch.inf if self.options.get("amp") and index == 2 else value

    def before_batch(self, optimizer, index):
        if self.options.get("late_group") and index == 3:
            self.zero_grad()
            optimizer.add_param_group({"params": [self.layer.bias], "lr": 0.03})

    def on_train_batch_start(self, batch, index):
        self.before_batch(self.trainer.optimizers[0], index)

    def training_step(self, batch, index):
        self.log("stuck", 1.0, batch_size=1)
        if self.automatic_optimization:
            return self.objective(batch, index)
        self.zero_grad()
        self.manual_backward(self.objective(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        setup, (weight, bias) = self.options, self.layer.parameters()
        if setup.get("manual"):
            return [SGD([bias], self.lr), SGD([weight], self.lr)]
        groups = [{"params": [weight]}, {"params": [bias], "lr": 0.03}] if setup.get("groups") else [weight, bias]
        rate = torch.tensor(self.lr) if setup.get("tensor_rate") else self.lr
        optimizer = (ChildSGD if setup.get("subclass") else SGD)(
            groups[:1] if setup.get("late_group") else groups, rate, **setup.get("sgd", {})
        )
        if "scheduler" not in setup:
            return {"optimizer": optimizer}
        scheduler = {"scheduler": SCHEDULERS[setup["scheduler"]](optimizer), "interval": "step", "monitor": "stuck"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def by_hand(epochs=1, **setup):
    model = Model(**setup)
    made, every = model.configure_optimizers(), setup.get("accumulate", 1)
    optimizers = made if setup.get("manual") else [made["optimizer"]]
    for index, batch in list(enumerate(batches())) * epochs:
        multiplier = (DIM / RANKS_OF_TARGETS[index]) ** (0.5 if setup.get("root") else 1)
        on_loss, on_rate = (multiplier, 1) if "mode" in setup else (1, multiplier)
        model.before_batch(optimizers[0], index)
        (model.objective(batch, index, on_loss) / every).backward()
        if (index + 1) % every:
            continue
        if "clip" in setup:
            nn.utils.clip_grad_norm_(model.parameters(), setup["clip"])
        rates = [group["lr"] for group in optimizers[-1].param_groups]
        for group, rate in zip(optimizers[-1].param_groups, rates, strict=True):
            group["lr"] = rate * on_rate
        for optimizer in optimizers if model.layer.weight.grad.isfinite().all() else []:
            optimizer.step()
        for group, rate in zip(optimizers[-1].param_groups, rates, strict=True):
            group["lr"] = rate
        model.zero_grad()
        if "scheduler" in setup:
            made["lr_scheduler"]["scheduler"].step(*[1.0] * (setup["scheduler"] == "plateau"))
    return model.layer.state_dict()


def fitter(*callbacks, epochs=1, **setup):
    callback = ESSFCallback(
        estimator="rank",
        interval=1,
        smoothing=0,
        mode=setup.get("mode", "rate"),
        optimizer=1 if "manual" in setup else None,
    )
    return trainer(
        max_epochs=epochs,
        callbacks=[callback, *callbacks],
        enable_checkpointing=bool(callbacks),
        use_distributed_sampler=False,
        gradient_clip_val=setup.get("clip"),
        accumulate_grad_batches=setup.get("accumulate", 1),
        plugins=[MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))] if "amp" in setup else None,
    )


def with_callback(**setup):
    model = Model(**setup)
    fitter(**setup).fit(model, loader())
    return model.layer.state_dict()


def second_fit():
    model, twice = Model(), fitter()
    twice.fit(model, loader())
    twice.fit_loop.max_epochs = 2
    twice.fit(model, loader())
    return model.layer.state_dict()


def resumed(folder):
    setup = {"sgd": {"momentum": 0.9}, "scheduler": "exponential"}
    fitter(ModelCheckpoint(folder, "saved")).fit(Model(**setup), loader())
    model = Model(**setup)
    fitter(epochs=2).fit(model, loader(), ckpt_path=folder / "saved.ckpt")
    return model.layer.state_dict()


def after_the_tuner():
    model, tuned = Model(), fitter()
    found = Tuner(tuned).lr_find(model, loader(), num_training=5, max_lr=0.01, update_attr=False)
    untouched = Tuner(trainer(use_distributed_sampler=False)).lr_find(
        Model(), loader(), num_training=5, max_lr=0.01, update_attr=False
    )
    assert found.results == untouched.results
    tuned.fit(model, loader())
    return model.layer.state_dict()


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_one_process(setup):
    torch.testing.assert_close(with_callback(**setup), by_hand(**setup))


def test_a_second_fit_does_not_stack_the_multiplier():
    torch.testing.assert_close(second_fit(), by_hand(epochs=2))


def test_resuming(tmp_path):
    torch.testing.assert_close(resumed(tmp_path), by_hand(epochs=2, sgd={"momentum": 0.9}, scheduler="exponential"))


def test_the_tuner_searches_unscaled_and_leaves_no_trace():
    torch.testing.assert_close(after_the_tuner(), by_hand())


def all_setups(folder):
    assert dist.get_world_size() == 2
    return [with_callback(**setup) for setup in SETUPS.values()], second_fit(), resumed(folder), after_the_tuner()


def test_two_ranks(tmp_path):
    expected = (
        [by_hand(**setup) for setup in SETUPS.values()],
        by_hand(epochs=2),
        by_hand(epochs=2, sgd={"momentum": 0.9}, scheduler="exponential"),
        by_hand(),
    )
    torch.testing.assert_close(on_ranks(all_setups, 2, tmp_path), [expected] * 2)


def test_a_step_that_raises_leaves_the_rate_as_it_was():
    class Failing(SGD):
        def step(self, closure):
            closure()
            raise RuntimeError("out of memory")

    model, failing = Model(), fitter()
    model.configure_optimizers = lambda: Failing(model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match="out of memory"):
        failing.fit(model, loader())
    assert failing.optimizers[0].param_groups[0]["lr"] == 0.01
