"""The default method: stages that validation rows choose, around a network in the leading components."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from scipy.stats import wasserstein_distance
from support import on_ranks, trainer
from torch.utils.data import DataLoader, TensorDataset

from sw_lightning import GaussianMap, ResidualTranslator, SWGenerator, c2st
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.metrics import column_errors
from sw_lightning.modules import Teaching
from sw_lightning.slicers import slicer_names
from sw_lightning.trained import export


def humps(count, dim=4, seed=0):
    x, y = torch.randn(2, count, dim, generator=torch.Generator().manual_seed(seed))
    y[:, 0] = 0.3 * y[:, 0] + 2 * y[:, 1].sign()
    return x, y


def fitted(x, y, steps=1, **settings):
    module = (SWGenerator if x is None else ResidualTranslator)(y.shape[1], preset="chain", seed=0, **settings)
    trainer(max_steps=steps, callbacks=[ESSFCallback()]).fit(
        module, CloudsDataModule(x, y, held_out=1e-3, batch_size=128)
    )
    return module.eval()


def test_flow_matching_parts_two_humps_and_the_whole_chain_matches_them():
    (x, y), (new, real) = humps(1500), humps(1500, seed=1)
    module, linear = fitted(x, y, 60), GaussianMap(x, y)(new)
    made = module.predict(new)
    module.network.load_state_dict(module.learner.kept.state_dict())
    taught = module.learner.body(module.learner.start(new)).detach()
    assert (taught[:, 0].abs() < 1).float().mean() < 0.4 * (linear[:, 0].abs() < 1).float().mean()
    errors = [wasserstein_distance(rows[:, 0], real[:, 0]) for rows in (made, linear)]
    assert errors[0] < 0.25 * errors[1]


def test_the_network_moves_the_leading_components_and_only_stretches_the_remainder():
    x, y = (cloud * torch.arange(1, 101) ** -0.7 for cloud in humps(400, 100))
    body = fitted(x, y, 5, hidden=[16]).learner.body
    (scores, remainder), (new_scores, new_remainder) = body.parts(x), body.parts(body(x).detach())
    assert 8 <= torch.linalg.matrix_rank(new_scores - scores, rtol=1e-3) <= 1 + 800 // 25
    assert torch.cosine_similarity(remainder, new_remainder).min() > 0.9999
    assert not torch.allclose(remainder, new_remainder, atol=1e-3)


def test_an_untaught_network_loses_to_the_sliced_steps_and_is_left_out():
    x, y = humps(1000)
    module = ResidualTranslator(4, preset=replace(ResidualTranslator.presets["chain"], teaching=Teaching(steps=1)))
    trainer(max_steps=1).fit(module, CloudsDataModule(x, y))
    assert "network" not in [operation.name for operation in module.map]
    (fresh := ResidualTranslator(4, preset="chain")).load_state_dict(module.state_dict())
    assert torch.equal(fresh.predict(x), module.predict(x))
    assert (module.predict(x)[:, 0].abs() < 1).float().mean() < 0.1


@pytest.mark.parametrize("lr", ["auto", 0.01])
def test_a_multiplier_is_announced_only_where_it_changes_the_weights(lr, caplog):
    def weights(*callbacks):
        torch.manual_seed(0)
        module = ResidualTranslator(12, [8], preset="small", lr=lr, seed=0)
        trainer(max_steps=8, callbacks=list(callbacks)).fit(module, CloudsDataModule(*humps(200, 12)))
        return module.network[-1].weight.detach()

    with caplog.at_level("INFO"):
        is_changed = not torch.allclose(weights(ESSFCallback()), weights(), rtol=1e-3, atol=1e-7)
    assert is_changed == ("is multiplied by" in caplog.text) == (lr != "auto")
    assert ("measured curvature" in caplog.text) == (lr == "auto")


def test_heavy_tails_counts_and_zeros_come_out_as_the_targets():
    def table(level, seed):
        rng = np.random.default_rng(seed)
        size = rng.gamma(8, 1 / 8, 1500)
        columns = [
            rng.lognormal(level, 2, 1500),
            rng.poisson((4 + 3 * level) * size),
            rng.normal(2 - 2 * level, size).clip(0),
        ]
        return torch.tensor(np.stack(columns, 1)).float()

    made, real = fitted(table(0, 0), table(1, 1)).predict(table(0, 2)), table(1, 3)
    assert (made >= 0).all() and (made[:, 1] % 1 == 0).all()
    assert (
        c2st(made, real, features="columns").value
        < 0.65
        < 0.9
        < c2st(GaussianMap(table(0, 0), table(1, 1))(table(0, 2)), real, features="columns").value
    )


@pytest.mark.parametrize("side", [0, 1])
def test_a_typo_changes_nothing_much(side):
    clouds = [70 + 10 * cloud for cloud in humps(600)]
    clouds[side][::200, 2] = torch.tensor([1e6, -9999, 1e4])
    new, real = (70 + 10 * cloud for cloud in humps(2000, seed=1))
    assert column_errors(fitted(*clouds, 20).predict(new), real).max() < 0.2


def test_rows_that_match_already_are_left_alone():
    x, y = torch.randn(2, 300, 100)
    module = fitted(x, y, 30)
    assert (module.predict(x) - x).square().mean() < 0.02


def test_far_rows_go_on_in_order_and_stay_finite():
    module, line = fitted(*humps(600), 30), torch.logspace(1, 6, 6)[:, None] * torch.tensor([0, 0, 1.0, 0])
    moved = module.predict(line)
    assert (
        (moved[:, 2].diff() > 0).all()
        and (moved[:, 2] / line[:, 2] > 0.3).all()
        and (moved.norm(dim=1) < 3 * line[:, 2]).all()
    )


@pytest.mark.parametrize("generator", [False, True])
@pytest.mark.parametrize(("rows", "dim"), [(10, 1), (30, 3), (30, 80), (40, 1100)])
def test_awkward_clouds_give_finite_rows_near_the_target(rows, dim, generator):
    x, y = torch.randn(2, rows, dim + 3)
    y += 5
    x[:, -1], y[:, -1], x[:, -2], y[:, -2], y[:, -3] = 1, 7.5, x[:, -2].sign(), y[:, -2].round(), y[:, 0]
    module = fitted(None if generator else x, y, 3)
    made = module.sample(200) if generator else module.predict(x)
    assert (made.mean(0) - y.mean(0)).abs().median() < 0.8 and (made[:, -1] == 7.5).all() and made.std(0).max() < 4
    fresh = type(module)(dim + 3, preset="chain")
    fresh.load_state_dict(module.state_dict())
    inputs = torch.randn(3, module.noise_dim if generator else dim + 3)
    assert torch.equal(fresh.eval()(inputs), module(inputs))


def test_the_generator_finds_clusters_and_copies_no_row():
    centres = 4 * torch.randn(6, 10)
    y, real = centres[torch.randint(6, (2, 1000))] + torch.randn(2, 1000, 10)
    made = fitted(None, y).sample(1000)
    assert c2st(made, real).value < 0.57
    assert torch.cdist(made, y).amin(1).median() > 0.95 * torch.cdist(made, real).amin(1).median()


@pytest.mark.parametrize("slicer", slicer_names())
def test_every_slicer_trains_the_network(slicer):
    x, y = humps(40, 40)
    module = ResidualTranslator(40, [8], preset="chain", slicer=slicer)
    moved = []
    watch = LambdaCallback(
        on_train_batch_end=lambda *_: moved.append(
            not module.network.last.weight.equal(module.learner.kept.last.weight)
        )
    )
    trainer(max_steps=2, callbacks=[watch]).fit(module, DataLoader(TensorDataset(x, y), 20, shuffle=True))
    assert moved[0]
    assert module.predict(x).isfinite().all()


def test_resuming_is_exact_and_the_export_is_the_whole_chain(tmp_path):
    x, y = humps(400, 12)
    y[:, 3] = (2 * y[:, 3]).round()

    brief = replace(ResidualTranslator.presets["chain"], teaching=Teaching(steps=60), stand_in=())

    def run(**resume):
        torch.manual_seed(0)
        module, saver = (
            ResidualTranslator(12, [8], preset=brief, seed=0),
            ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=True),
        )
        data = CloudsDataModule(x, y, batch_size=32, steps_per_epoch=55)
        trainer(max_steps=110, callbacks=[ESSFCallback(), saver], enable_checkpointing=True).fit(module, data, **resume)
        return module

    unbroken = run()
    names = [operation.name for operation in unbroken.map]
    assert names[names.index("network") + 1 :][-2:] in (
        [last, "unmoved columns"] for last in ("column maps", "rounding")
    )
    torch.testing.assert_close(
        run(ckpt_path=tmp_path / "step=55.ckpt").state_dict(), unbroken.state_dict(), rtol=0, atol=0
    )
    assert torch.equal(
        ResidualTranslator.load_from_checkpoint(tmp_path / "step=110.ckpt", "cpu", preset=brief).predict(x),
        unbroken.predict(x),
    )
    export(unbroken, "map.pt2")
    torch.testing.assert_close(torch.export.load("map.pt2").module()(x), unbroken.predict(x))
    torch.testing.assert_close(unbroken.to_torchscript()(x), unbroken.predict(x))


def translated():
    x, y = humps(300)
    return fitted(x, y, 10).predict(x), fitted(None, y, 2).sample(5, torch.Generator().manual_seed(0))


def test_two_ranks_end_with_one_chain_like_one_process():
    first, second = on_ranks(translated, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert (first[0] - translated()[0]).abs().mean() < 0.3
