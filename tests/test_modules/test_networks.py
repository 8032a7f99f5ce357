import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import clouds, on_ranks, trainer
from torch import nn

from sw_lightning import DivergenceError, ResidualTranslator, SlicedWassersteinLoss, SWGenerator, sliced_wasserstein
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.slicers import DSWSlicer


def data(scale=1.0, generator=False, **settings):
    x, y = clouds(400, 300, 6, torch.float32)
    settings = {"batch_size": 64, "steps_per_epoch": 20, **settings}
    return CloudsDataModule(None if generator else scale * x, scale * (y + 2), **settings)


def own_network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6))


def test_the_default_networks_are_the_papers():
    def widths(module):
        return [layer.out_features for layer in module.network if isinstance(layer, nn.Linear)]

    assert widths(ResidualTranslator()) == [1024, 1024, 512] and widths(SWGenerator()) == [256, 512, 1024, 512]


@pytest.mark.parametrize("multiplier", [1, 3])
def test_a_given_rate_equals_a_hand_written_loop(multiplier):
    module = ResidualTranslator(network=own_network(), lr=0.05, seed=4)
    trainer(max_steps=20, callbacks=[ESSFCallback(effective_dim=2)] if multiplier > 1 else []).fit(module, data())
    network, loss = own_network(), SlicedWassersteinLoss(seed=4)
    optimizer = torch.optim.SGD(network.parameters(), 0.05 * multiplier)
    for source, target in data().train_dataloader():
        optimizer.zero_grad()
        loss(source + network(source), target).backward()
        optimizer.step()
    torch.testing.assert_close(module.network.state_dict(), network.state_dict())


@pytest.mark.parametrize("settings", [{}, {"p": 1}, {"root": True}, {"p": 3}])
def test_auto_learns_the_same_at_any_data_scale(settings):
    x, y = clouds(400, 300, 6, torch.float32)
    results = []
    for scale in (1.0, 128.0, 1 / 128):
        torch.manual_seed(0)
        module = ResidualTranslator(6, [16], **settings)
        trainer(max_steps=80, callbacks=[ESSFCallback()]).fit(module, data(scale))
        results.append(module.predict(scale * x) / scale)
        assert sliced_wasserstein(results[-1], results[0]) < 1e-3
    assert sliced_wasserstein(results[0], y + 2) < 0.02 * sliced_wasserstein(x, y + 2)


def test_a_rate_that_is_too_high_backs_off_and_no_checkpoint_holds_nan(messages, tmp_path):
    module, saver = (
        ResidualTranslator(6, [16], lr=300.0),
        ModelCheckpoint(tmp_path, every_n_train_steps=7, save_top_k=-1),
    )
    trainer(max_steps=250, callbacks=[saver], enable_checkpointing=True).fit(module, data())
    assert module.back_offs > 0 and any("Backing off" in line for line in messages)
    for path in tmp_path.glob("*.ckpt"):
        state = torch.load(path, weights_only=True)["state_dict"]
        assert all(value.isfinite().all() for value in state.values() if torch.is_tensor(value))
    x, y = clouds(400, 300, 6, torch.float32)
    assert sliced_wasserstein(module.predict(x), y + 2) < 0.2 * sliced_wasserstein(x, y + 2)


def test_divergence_can_stop_the_run_with_its_cause():
    with pytest.raises(DivergenceError, match="diverged by step 25.*lower rate"):
        trainer(max_steps=50).fit(ResidualTranslator(6, [16], lr=1e4, on_divergence="stop"), data())


@pytest.mark.parametrize("kind", [ResidualTranslator, SWGenerator])
@pytest.mark.parametrize("slicer", ["sw", "dsw"])
def test_a_resumed_run_equals_an_unbroken_one(kind, slicer, tmp_path):
    def run(**resume):
        module = kind(6, [16], slicer=DSWSlicer("original", steps=2) if slicer == "dsw" else slicer)
        callbacks = [
            ESSFCallback(interval=7),
            ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=True),
        ]
        trainer(max_steps=60, callbacks=callbacks, enable_checkpointing=True).fit(
            module, data(generator=kind is SWGenerator), **resume
        )
        return module.network.state_dict()

    unbroken = run()
    torch.testing.assert_close(run(ckpt_path=tmp_path / "step=20.ckpt"), unbroken, rtol=0, atol=0)


def test_predicting_from_a_checkpoint():
    module, fitter = (
        ResidualTranslator(network=own_network(), num_slices=np.int64(9), slicer=DSWSlicer(kappa=3)),
        trainer(max_steps=5),
    )
    fitter.fit(module, data())
    fitter.save_checkpoint("a.ckpt", weights_only=False)
    loaded = ResidualTranslator.load_from_checkpoint("a.ckpt", network=own_network())
    new = np.random.default_rng(0).normal(size=(1, 6))
    assert torch.equal(loaded.predict(new), module.predict(new)) and loaded.loss.slicer.kappa == 3
    assert trainer().predict(loaded, data())[0].shape == (57, 6)
    with pytest.raises(ValueError, match="your own network"):
        ResidualTranslator.load_from_checkpoint("a.ckpt")
    with pytest.raises(ValueError, match="ResidualTranslator, not of SWGenerator"):
        SWGenerator(6).on_load_checkpoint(torch.load("a.ckpt", weights_only=True))


def test_rows_of_another_width_are_named():
    with pytest.raises(ValueError, match="built with dim=512"):
        trainer(max_steps=1).fit(ResidualTranslator(hidden=[4]), data())


def trained_and_noise():
    module = ResidualTranslator(network=own_network(), seed=2)
    trainer(max_steps=40, precision="64-true", callbacks=[ESSFCallback(interval=5)]).fit(module, data(batch_size=33))
    generator, noise = SWGenerator(6, [8]), []
    generator.network.register_forward_pre_hook(lambda _, inputs: noise.append(inputs[0][0]))
    trainer(max_steps=3).fit(generator, data(generator=True))
    return module.network.state_dict(), noise[-1]


def test_two_ranks_train_like_one_and_draw_different_noise():
    (first, first_noise), (second, second_noise) = on_ranks(trained_and_noise, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, trained_and_noise()[0], rtol=1e-3, atol=1e-4)
    assert not torch.equal(first_noise, second_noise)
