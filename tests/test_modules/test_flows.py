import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support import clouds, on_ranks, pot_w2, trainer

from sw_lightning import DatasetFlow, ParticleFlow, SlicedWassersteinLoss, Slicer, dataset_distance
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.datamodules import ToyFlowDataModule, three_rings
from sw_lightning.labelled import match_classes
from sw_lightning.metrics import column_errors
from sw_lightning.slicers import span_basis
from sw_lightning.theory import column_units


@pytest.mark.parametrize("shape", ["swiss-roll", "8-gaussians", "knot"])
@pytest.mark.parametrize("dim", [2, 100])
def test_toys_converge_and_stop(shape, dim):
    for seed in range(3):
        data = ToyFlowDataModule(shape, dim, seed=seed)
        flow, fitter = ParticleFlow(data.source, seed=seed), trainer(max_steps=3000, callbacks=[ESSFCallback()])
        fitter.fit(flow, data)
        assert flow.converged and fitter.global_step < 3000 and pot_w2(flow.particles, data.target) < 1e-5, seed


def test_auto_respects_the_limit_of_few_slices():
    x, y = clouds(20, 20, 400, torch.float32)
    flow = ParticleFlow(x, y, num_slices=10)
    trainer(max_steps=100).fit(flow)
    assert flow.effective_lr == pytest.approx(20 * 400 / 2 * 10 / (10 + 399), rel=0.05) and flow.back_offs == 0


@pytest.mark.parametrize("convention", ["mean", "paper"])
def test_a_given_rate_equals_a_hand_written_loop(convention):
    x, y = clouds()
    flow = ParticleFlow(x, y, lr=0.5, convention=convention, seed=1)
    trainer(max_steps=30).fit(flow)
    loss = SlicedWassersteinLoss(seed=1)
    for _ in range(30):
        value = loss(x.requires_grad_(), y)
        x = (x - 0.5 * torch.autograd.grad((len(x) * value).sqrt() if convention == "paper" else value, x)[0]).detach()
    torch.testing.assert_close(flow.particles.detach(), x)


def test_weighted_particles_find_the_points_of_their_weight():
    target, weights = torch.tensor([[0.0, 0], [5, 0], [0, 5]]), torch.tensor([1.0, 1, 2])
    flow = ParticleFlow(torch.randn(8, 2), target, source_weights=torch.full((8,), 3.0), target_weights=weights)
    trainer(max_steps=1500).fit(flow)
    assert pot_w2(flow.particles, target, None, weights) < 1e-3


def test_minibatch_targets_and_tolerance():
    x, y = clouds(100, 1000, 2)
    flow = ParticleFlow(x, y + 5, target_batch_size=100)
    trainer(max_steps=400).fit(flow)
    assert pot_w2(flow.particles, y + 5) < pot_w2(y[:100], y)
    fitter = trainer(max_steps=400)
    fitter.fit(ParticleFlow(x, y, tolerance=0.5))
    assert fitter.global_step == 25


def flowed():
    x, y = clouds(21, 30)
    particles = ParticleFlow(x, y, source_weights=torch.linspace(1, 2, 21), target_batch_size=15, seed=0)
    trainer(max_steps=30, callbacks=[ESSFCallback()]).fit(particles)
    source, target = three_rings(20)
    rings = DatasetFlow(*source, *target, num_slices=200, seed=0)
    trainer(max_steps=200).fit(rings)
    return particles.particles.detach(), rings.particles.detach()


def test_two_ranks_flow_like_one():
    first, second = on_ranks(flowed, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first[0], flowed()[0])
    source, target = three_rings(20)
    assert match_classes(first[1], source.labels, *target).wow < 1e-3


@pytest.mark.parametrize("distance", ["swb1dg", "swbg", "sotdd", "otdd", "otdd-gaussian"])
def test_the_rings_are_reached(distance):
    source, target = three_rings()
    flow = DatasetFlow(*source, target.points, np.array(["a", "b", "c"])[target.labels], distance=distance)
    trainer(max_steps=30 if distance.startswith("otdd") else 400).fit(flow)
    labels = np.array(flow.matched_labels())
    for index, name in enumerate("abc"):
        assert pot_w2(flow.particles[labels == name], target.points[target.labels == index]) ** 2 < 1e-8


def test_momentum_and_an_own_distance_equal_a_hand_written_loop():
    (x, a), (y, b) = three_rings(5)

    def distance(x, a, y, b, generator):
        return dataset_distance(x, a, y, b, num_slices=20, generator=torch.Generator().manual_seed(0))

    flow = DatasetFlow(x, a, y, b, distance=distance, lr=0.2, momentum=0.9)
    trainer(max_steps=10).fit(flow)
    velocity = 0
    for _ in range(10):
        velocity = len(x) * torch.autograd.grad(distance(x.requires_grad_(), a, y, b, None) ** 2, x)[0] + 0.9 * velocity
        x = (x - 0.2 * velocity).detach()
    torch.testing.assert_close(flow.particles.detach(), x)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_resumed_flow_equals_an_unbroken_one(labelled, tmp_path):
    def run(**resume):
        source, target = three_rings(10)
        if labelled:
            flow = DatasetFlow(*source, *target, momentum=0.5, num_slices=5)
        else:
            flow = ParticleFlow(source.points, target.points[1:], num_slices=5)
        saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        trainer(max_steps=120, callbacks=[saver], enable_checkpointing=True).fit(flow, **resume)
        return flow.particles

    assert torch.equal(run(), run(ckpt_path=tmp_path / "epoch=0.ckpt"))


def test_a_flow_that_cannot_get_further_says_that_it_is_stuck(messages):
    class FirstAxisOnly(Slicer):
        def directions(self, clouds, num_slices):
            return torch.eye(1, 2)

    x, y = clouds(20, 20, 2, torch.float32)
    flow = ParticleFlow(x, y, slicer=FirstAxisOnly())
    frozen = LambdaCallback(on_before_optimizer_step=lambda *_: flow.particles.grad.zero_())
    trainer(max_steps=400, callbacks=[frozen]).fit(flow)
    assert flow.stuck and not flow.converged and any("is stuck" in line for line in messages)


def test_columns_in_any_units_are_all_matched():
    scales = torch.tensor([1e-4, 1, 1e4])
    x, y = (cloud * scales + torch.tensor([0, 0, 1e7]) for cloud in clouds(50, 70, 3, torch.float32))
    flow = ParticleFlow(x, y, column_units=column_units(x, y, ratio=4))
    trainer(max_steps=300).fit(flow)
    assert column_errors(flow.particles.detach(), y).max() < 0.2
    assert span_basis(x, y).shape == (3, 3)


def test_classes_that_both_sets_name_go_to_their_namesakes():
    labels = ["cat"] * 20 + ["dog"] * 20
    source = torch.randn(40, 2) / 10 + torch.tensor([0.0, 10.0]).repeat_interleave(20)[:, None]
    for by_name, cats in ((True, 11), (False, 1)):
        flow = DatasetFlow(source, labels, source + 1, labels[::-1], num_slices=50, pair_by_name=by_name, seed=0)
        trainer(max_steps=40).fit(flow)
        assert flow.particles[:20].mean().item() == pytest.approx(cats, abs=0.3)
        assert flow.matched_labels()[0] == ("cat" if by_name else "dog")
