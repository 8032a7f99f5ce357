"""Translators and generators that start from a closed form."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support import on_ranks, trainer
from torch.utils.data import DataLoader, TensorDataset

from sw_lightning import GaussianMap, ResidualTranslator, SWGenerator, sliced_wasserstein
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.maps import Potential
from sw_lightning.metrics import column_errors
from sw_lightning.stages import Batch

KINDS = {
    "standard": lambda width=16, **settings: ResidualTranslator(3, [width, width], preset="standard", **settings),
    "learned": lambda width=16, **settings: KINDS["standard"](width, slicer="learned", **settings),
    "optimal": lambda width=16, **settings: ResidualTranslator(3, [width, width], preset="optimal", **settings),
    "generator": lambda width=16, **settings: SWGenerator(3, [width, width], preset="standard", **settings),
}


def bent(count, seed=0):
    """Normal rows, and other normal rows after a map that is optimal, as it rises along each axis."""
    x, z = torch.randn(2, count, 3, generator=torch.Generator().manual_seed(seed))
    return x, optimal_map(z)


def optimal_map(x):
    return x + 1.5 * torch.tanh(3 * x)


def test_training_starts_at_the_gaussian_map_with_any_loader():
    x, y = bent(500)
    for loader in (CloudsDataModule(x, y, held_out=0.004), DataLoader(TensorDataset(x, y), 50, shuffle=True)):
        trainer(max_steps=1).fit(module := KINDS["standard"](lr=1e-9), loader)
        torch.testing.assert_close(module.predict(x), GaussianMap(x, y)(x), atol=0.25, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_each_preset_beats_the_closed_form_in_any_units(kind):
    scales, offsets = torch.tensor([1e-3, 1, 1e4]), torch.tensor([0, -5, 1.7e9])
    (x, y), (new, real) = bent(3000), bent(2000, seed=1)
    data = CloudsDataModule(None if kind == "generator" else x * scales + offsets, y * scales + offsets, batch_size=128)
    steps = 200 if kind == "optimal" else 700
    trainer(max_steps=steps, callbacks=[ESSFCallback()]).fit(module := KINDS[kind](64, seed=0), data)
    made = ((module.sample(2000) if kind == "generator" else module.predict(new * scales + offsets)) - offsets) / scales
    closed = GaussianMap(x, y)(new)
    ratios = column_errors(made, real) / column_errors(closed, real)
    assert ratios.max() < 1.15 and ratios.mean() < (0.99 if kind == "generator" else 0.85) and module.back_offs == 0
    if kind in ("optimal", "standard"):
        assert (made - optimal_map(new)).square().mean() < 0.85 * (closed - optimal_map(new)).square().mean()


def test_the_potentials_gradient_is_autograds():
    potential, rows = Potential([3, 5, 4, 3]).double(), torch.randn(7, 3).double().requires_grad_()
    torch.nn.init.normal_(potential.readout)
    torch.testing.assert_close(potential(rows), torch.autograd.grad(potential.value(rows).sum(), rows)[0])


def test_validation_rows_are_in_no_batch_and_are_not_the_reported_ones():
    rows = torch.arange(700.0)[:, None]
    data, trained = CloudsDataModule(rows, rows, validation=0.1, steps_per_epoch=30), set()
    watch = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: trained.update(batch[1].flatten().tolist()))
    module, validated = ResidualTranslator(1, [2], preset="standard"), set()
    note = LambdaCallback(on_train_start=lambda *_: validated.update(module._fit.rows[1].target[:, 0].tolist()))
    trainer(max_steps=30, callbacks=[watch, note]).fit(module, data)
    groups = [trained, validated, set(data.target.held_out.flatten().tolist())]
    assert list(map(len, groups)) == [540, 60, 100] and len(set().union(*groups)) == 700


def test_training_that_only_harms_leaves_the_start_and_patience_ends_it():
    x, y = torch.randn(2, 600, 3)
    module = KINDS["standard"](optimizer=lambda parameters: torch.optim.SGD(parameters, 1e-9), patience=1)
    spoil = LambdaCallback(on_train_batch_start=lambda *_: module.network[-1].bias.data.add_(0.005))
    fitter, data = trainer(max_steps=1000, callbacks=[spoil]), CloudsDataModule(x, y)
    fitter.fit(module, data)
    assert fitter.global_step == 100 and module.learner.choices.kept_step == 0
    training = Batch(data.source.train, data.target.train).split(0.1)[0]
    torch.testing.assert_close(module.predict(x), GaussianMap(*training[:2])(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_resuming_is_exact_and_bare_weights_predict_the_same(kind, tmp_path):
    x, y = bent(400)

    def run(**resume):
        torch.manual_seed(0)
        module, saver = (
            KINDS[kind](seed=0),
            ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=True),
        )
        data = CloudsDataModule(None if kind == "generator" else x, y, batch_size=32, steps_per_epoch=55)
        trainer(max_steps=110, callbacks=[ESSFCallback(), saver], enable_checkpointing=True).fit(module, data, **resume)
        return module

    unbroken = run()
    torch.testing.assert_close(
        run(ckpt_path=tmp_path / "step=55.ckpt").state_dict(), unbroken.state_dict(), rtol=0, atol=0
    )
    fresh, inputs = KINDS[kind](), torch.randn(5, 8 if kind == "generator" else 3)
    fresh.load_state_dict(unbroken.state_dict())
    assert torch.equal(fresh.eval()(inputs), unbroken.eval()(inputs))
    torch.testing.assert_close(unbroken.to_torchscript()(inputs), unbroken.eval()(inputs))


def translated():
    x, y = bent(400)
    results = []
    for kind in ("standard", "learned"):
        torch.manual_seed(0)
        trainer(max_steps=12).fit(module := KINDS[kind](seed=0), CloudsDataModule(x.double(), y, batch_size=32))
        results.append(module.train()(x).detach())
    return results


def test_two_ranks_train_a_preset_like_one():
    first, second = on_ranks(translated, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert all(
        sliced_wasserstein(ours, alone, root=True) < 0.02 for ours, alone in zip(first, translated(), strict=True)
    )
