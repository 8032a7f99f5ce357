"""Users' own networks and loaders, generation by class, and a callback that sees collapse."""

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from support import on_ranks, trainer
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from sw_lightning import ResidualTranslator, SlicedWassersteinLoss, SWGenerator, SWModule
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback, SamplePictures
from sw_lightning.datamodules import CloudsDataModule


class Painter(nn.Module):
    def __init__(self):
        super().__init__()
        self.noise, self.classes = nn.Linear(2, 16), nn.Embedding(3, 16)
        self.classes.weight.data.zero_()

    def forward(self, noise, labels):
        return (self.noise(noise) + self.classes(labels)).view(-1, 1, 4, 4)


@pytest.mark.parametrize("own", [True, False])
def test_each_class_gets_its_own_rows(own):
    labels = torch.multinomial(torch.tensor([0.7, 0.25, 0.05]), 1000, replacement=True)
    images = (labels[:, None] / 10 + 0.02 * torch.randn(1000, 16)).view(-1, 1, 4, 4)
    module = SWGenerator(16, [16], network=Painter() if own else None, noise_dim=2, num_classes=3)
    trainer(max_steps=250).fit(module, DataLoader(TensorDataset(images, labels), 64, shuffle=True, drop_last=True))
    for label in range(3):
        assert module.sample(200, labels=label).mean() == pytest.approx(label / 10, abs=0.03)
    assert not own or SamplePictures().images(module).shape[0] == 3 * 65 + 1
    with pytest.raises(ValueError, match="from 0 to 2"):
        module.sample(1, labels=[3])


@pytest.mark.parametrize("preset", ["standard", "chain"])
def test_a_preset_that_cannot_take_a_network_refuses_by_name(preset):
    with pytest.raises(ValueError, match=f"preset='{preset}' needs a network"):
        SWGenerator(16, preset=preset, noise_dim=2, network=nn.Sequential(nn.Linear(2, 16), nn.Unflatten(1, (4, 4))))


def test_a_dict_of_labelled_loaders_is_read_whole_and_each_validation_loader_is_logged():
    x, y = torch.randn(300, 3), torch.randn(200, 3) + 4
    loaders = {
        side: DataLoader(TensorDataset(rows, torch.zeros(len(rows))), 8, shuffle=True)
        for side, rows in (("source", x), ("target", y))
    }
    checks = [DataLoader(TensorDataset(x[:200], y + shift), 200) for shift in (0, 5)]
    module = ResidualTranslator(3, [4], preset="standard")
    (fitter := trainer(max_steps=2, limit_val_batches=1, val_check_interval=2)).fit(module, loaders, checks)
    torch.testing.assert_close(module.learner.body.centres[0], x.mean(0))
    near, far = (fitter.callback_metrics[f"val_loss/dataloader_idx_{index}"] for index in range(2))
    assert far > 10 * near


def validated():
    torch.manual_seed(0)
    rows = TensorDataset(torch.randn(11, 2), torch.randn(11, 2) + 1)
    module = ResidualTranslator(2, [4], seed=0)
    return trainer(limit_val_batches=1.0).validate(module, DataLoader(rows, 32), verbose=False)[0]["val_loss"]


def test_a_padded_sampler_changes_no_validation_loss():
    assert on_ranks(validated, 2) == pytest.approx([validated()] * 2, rel=1e-5)


def test_activation_checkpointing_repeats_the_noise():
    class Generator(SWModule):
        def __init__(self, call):
            super().__init__(seed=0)
            torch.manual_seed(0)
            self.network, self.call = nn.Linear(2, 2), call

        def clouds(self, batch):
            return self.call(lambda: self.network(self.noise(len(batch[0]), 2))), batch[0]

    data = torch.randn(200, 2)
    modules = [Generator(lambda block: block()), Generator(lambda block: checkpoint(block, use_reentrant=False))]
    for module in modules:
        module.lr = 0.1
        trainer(max_steps=5).fit(module, CloudsDataModule(target=data))
    torch.testing.assert_close(modules[0].network.weight, modules[1].network.weight)


def test_sgd_from_the_command_line_gets_the_automatic_rate(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    model = {"dim": 3, "hidden": [4], "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.5}}}
    module = LightningCLI(ResidualTranslator, args={"model": model}, run=False, seed_everything_default=False).model
    trainer(max_steps=2).fit(module, CloudsDataModule(*torch.randn(2, 100, 3)))
    assert module._session.is_auto and module.trainer.optimizers[0].param_groups[0]["momentum"] == 0.5


class Coder(LightningModule):
    """Its code of 16 dimensions has at most ``rank`` of them."""

    def __init__(self, rank, slicer="sw"):
        super().__init__()
        self.network, self.loss = nn.Linear(rank, 16), SlicedWassersteinLoss(slicer)

    def sample(self, count):
        return self.network(torch.from_numpy(np.random.randn(count, self.network.in_features)).float())

    def training_step(self, batch):
        return self.loss(self.sample(128), torch.distributions.Normal(0.0, 1.0))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


@pytest.mark.parametrize(("rank", "slicer", "advice"), [(3, "sw", '"axes"'), (3, "axes", "weight"), (64, "sw", None)])
def test_the_callback_speaks_of_a_lost_rank_once_and_leaves_training_alone(rank, slicer, advice, caplog):
    def fitted(*callbacks):
        torch.manual_seed(0)
        np.random.seed(0)
        (fitter := trainer(max_steps=120, callbacks=list(callbacks))).fit(module := Coder(rank, slicer), range(200))
        return module.network.weight, fitter.callback_metrics

    with caplog.at_level("INFO"):
        weights, metrics = fitted(ESSFCallback(), DistanceMonitor(target=torch.randn(64, 16)))
    said = [message for message in caplog.messages if "collapsed" in message]
    assert torch.equal(weights, fitted()[0]) and len(said) == (advice is not None)
    assert metrics["essf/rank_ratio"] == pytest.approx(0.2 if advice else 0.85, abs=0.15)
    assert all(advice in message and (slicer == "sw" or "axes" not in message) for message in said)


def test_outputs_that_are_sorted_within_each_row_are_no_sw_term():
    class Quantiles(Coder):
        def training_step(self, batch):
            first, second = map(self.network, torch.randn(32, 50) + 0.2 * torch.randn(2, 32, 50))
            return (first.sort(dim=1).values - second.sort(dim=1).values.detach()).square().mean()

    trainer(max_steps=2, callbacks=[callback := ESSFCallback()]).fit(Quantiles(50), range(2))
    assert not callback._watch.has_terms


def test_a_model_that_holds_the_loss_can_be_scripted():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network, self.loss = nn.Linear(2, 2), SlicedWassersteinLoss()

        def forward(self, rows):
            return self.network(rows)

    model, rows = Model(), torch.randn(3, 2)
    assert torch.equal(torch.jit.script(model)(rows), model(rows))
