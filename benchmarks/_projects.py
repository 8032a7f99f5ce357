"""Seven small projects, written as people write them. Nothing here knows of sw-lightning.

Each has the dimension, order and root that its SW term really has, and a ``score`` on rows that it did not train on.
"""

from typing import Any

import ot
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, normalize


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in zip(widths, widths[1:]):  # noqa: B905, RUF007
        layers += [nn.Linear(before, after), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def fixed(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def evaluation_sw2(x: Tensor, y: Tensor) -> float:
    directions = normalize(fixed(300, x.shape[-1]), dim=1)
    return ((directions @ x.mT).sort().values - (directions @ y.mT).sort().values).square().mean().sqrt().item()


class Project(LightningModule):
    truth: tuple[int, float, bool]
    rates: tuple[float, float]
    rows_in_batch = 128

    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr

    def draw(self, count: int) -> Any:
        """Curved data of about five dimensions, inside 80."""
        z = torch.randn(count, 5)
        return (z + 0.5 * z.roll(1, 1).sin()) @ torch.linalg.qr(fixed(80, 5)).Q.T

    def score(self) -> float:
        raise NotImplementedError

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], self.lr)


class PotGenerator(Project):
    truth, rates = (80, 2, True), (0.01, 10.0)

    def __init__(self, lr: float) -> None:
        super().__init__(lr)
        self.net = mlp(8, 64, 80)

    def training_step(self, batch: Tensor) -> Tensor:
        seed = int(torch.randint(2**31, ()))
        return ot.sliced_wasserstein_distance(self.net(torch.randn(len(batch), 8)), batch, n_projections=50, seed=seed)

    def score(self) -> float:
        return evaluation_sw2(self.net(torch.randn(2000, 8)), self.draw(2000))


class Autoencoder(Project):
    """After Kolouri et al. (2019)."""

    truth, rates = (8, 2, False), (0.003, 3.0)

    def __init__(self, lr: float) -> None:
        super().__init__(lr)
        self.encoder, self.decoder = mlp(80, 32, 8), mlp(8, 32, 80)

    def training_step(self, batch: Tensor) -> Tensor:
        codes, theta = self.encoder(batch), normalize(torch.randn(50, 8), dim=1)
        encoded, prior = codes.matmul(theta.transpose(0, 1)), torch.randn_like(codes).matmul(theta.transpose(0, 1))
        gaps = torch.sort(encoded.transpose(0, 1), dim=1)[0] - torch.sort(prior.transpose(0, 1), dim=1)[0]
        return 10 * mse_loss(self.decoder(codes), batch) + gaps.pow(2).mean()

    def score(self) -> float:
        codes = self.encoder(rows := self.draw(2000))
        return 10 * mse_loss(self.decoder(codes), rows).item() + evaluation_sw2(codes, torch.randn_like(codes)) ** 2


class AdamAutoencoder(Autoencoder):
    rates = (1e-4, 0.1)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.lr)


class PointCloudAutoencoder(Project):
    """Flat ellipses of 64 points, with a root for each pair."""

    truth, rates, rows_in_batch = (3, 2, True), (0.01, 10.0), 16

    def __init__(self, lr: float) -> None:
        super().__init__(lr)
        self.encoder, self.decoder = mlp(3, 32, 16), mlp(16, 64, 64 * 3)

    def draw(self, count: int) -> Tensor:
        angles = 6.283 * torch.rand(count, 64)
        return torch.stack([angles.cos(), angles.sin(), 0.05 * angles.cos()], dim=2) * (0.3 + torch.rand(count, 1, 3))

    def forward(self, clouds: Tensor) -> Tensor:
        return self.decoder(self.encoder(clouds).amax(1)).view_as(clouds)

    def training_step(self, batch: Tensor) -> Tensor:
        theta = normalize(torch.randn(len(batch), 30, 3), dim=2)
        made, real = (cloud.bmm(theta.transpose(1, 2)).transpose(1, 2).sort(dim=2)[0] for cloud in (self(batch), batch))
        return (made - real).square().mean((1, 2)).sqrt().mean()

    def score(self) -> float:
        return evaluation_sw2(self(clouds := self.draw(100)), clouds)


class DomainAdaptation(Project):
    """One optimiser fits a classifier to the source. The other aligns a target encoder to it, by SW_1 alone."""

    truth, rates = (32, 1, False), (0.003, 3.0)

    def __init__(self, lr: float) -> None:
        super().__init__(lr)
        self.automatic_optimization = False
        self.source, self.target, self.head = mlp(80, 32, 32), mlp(80, 32, 32), nn.Linear(32, 2)

    def draw(self, count: int) -> Any:
        source = super().draw(count)
        return torch.utils.data.TensorDataset(source, (source[:, 0] > 0).long(), 1.5 * super().draw(count) + 0.2)

    def training_step(self, batch: list[Tensor]) -> None:
        source, labels, target = batch
        classifying, aligning = self.optimizers()  # type: ignore[attr-defined]
        classifying.zero_grad()
        self.manual_backward(cross_entropy(self.head(features := self.source(source)), labels))
        classifying.step()
        theta = normalize(torch.randn(32, 64), dim=0)
        mine, theirs = (torch.einsum("nd,dl->nl", rows, theta) for rows in (self.target(target), features.detach()))
        aligning.zero_grad()
        self.manual_backward((mine.sort(0).values - theirs.sort(0).values).abs().mean())
        aligning.step()

    def configure_optimizers(self) -> Any:
        classifier = [*self.source.parameters(), *self.head.parameters()]
        return torch.optim.Adam(classifier, 1e-4), torch.optim.SGD(self.target.parameters(), self.lr)

    def score(self) -> float:
        source, _, target = self.draw(2000).tensors
        features = self.source(source)
        return evaluation_sw2(self.target(target), features) / features.var(0).mean().sqrt().item()


class Texture(Project):
    """After Heitz et al. (2021): a picture is optimised, so that its convolution features match an example's."""

    truth, rates, rows_in_batch = (48, 2, False), (30.0, 100_000.0), 1

    def __init__(self, lr: float) -> None:
        super().__init__(lr)
        self.features = nn.Sequential(nn.Conv2d(3, 48, 3), nn.ReLU()).requires_grad_(False)
        self.picture = nn.Parameter(0.3 * torch.randn(1, 3, 18, 18))

    def draw(self, count: int) -> Tensor:
        waves = torch.arange(18.0)[:, None] * 0.9 + torch.arange(18.0) * 0.4
        return (waves.sin() * torch.tensor([1.5, 1.0, -0.5])[:, None, None] + 0.1 * fixed(3, 18, 18)).expand(
            count, -1, -1, -1
        )

    def training_step(self, batch: Tensor) -> Tensor:
        theta = normalize(torch.randn(48, 48), dim=1)[..., None, None]
        made, real = (torch.conv2d(self.features(one), theta).flatten(2).sort()[0] for one in (self.picture, batch))
        return mse_loss(made, real)

    def score(self) -> float:
        made, real = (self.features(one).flatten(2).mT for one in (self.picture, self.draw(1)))
        return evaluation_sw2(made, real)


class SquaredGenerator(PotGenerator):
    truth, rates = (80, 2, False), (0.05, 50.0)

    def training_step(self, batch: Tensor) -> Tensor:
        theta = normalize(torch.randn(80, 50), dim=0)
        return mse_loss((self.net(torch.randn(len(batch), 8)) @ theta).sort(0)[0], (batch @ theta).sort(0)[0])


class AdamGenerator(PotGenerator):
    def __init__(self, lr: float, slices: int = 128) -> None:
        super().__init__(lr)
        self.slices = slices

    def training_step(self, batch: Tensor) -> Tensor:
        theta = normalize(torch.randn(self.slices, batch.shape[1]), dim=1)
        return mse_loss((theta @ self.sample(len(batch)).T).sort()[0], (theta @ batch.T).sort()[0])

    def sample(self, count: int) -> Tensor:
        return self.net(torch.randn(count, self.net[0].in_features))  # type: ignore[call-overload]

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.lr)


class WideGenerator(AdamGenerator):
    def __init__(self, lr: float) -> None:
        super().__init__(lr)
        self.net = mlp(64, 128, 64)

    def draw(self, count: int) -> Any:
        return 2 * torch.randn(count, 64) @ fixed(64, 64) / 8


PROJECTS: dict[str, type[Project]] = {
    "POT generator": PotGenerator,
    "Hand-written generator": SquaredGenerator,
    "SW autoencoder, SGD": Autoencoder,
    "SW autoencoder, Adam": AdamAutoencoder,
    "Point-cloud autoencoder": PointCloudAutoencoder,
    "Domain adaptation": DomainAdaptation,
    "Texture": Texture,
}
