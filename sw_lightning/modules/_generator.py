"""The SW generator."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._common import distributed as group
from sw_lightning._common.batch import Batch
from sw_lightning._common.checks import Array, check_count
from sw_lightning._common.random import derived_generator
from sw_lightning.fitting import GENERATOR_PRESETS, Adam, CloudPair, Method
from sw_lightning.loss import FeatureEncoder, SlicedFeatureLoss
from sw_lightning.maps import Generation, PictureNetwork
from sw_lightning.modules._network import NetworkModule, named

_ADAM = Adam(4e-3, (0.5, 0.99))
# Features have hundreds of directions that matter, and slices cost little beside the encoder.
_FEATURE_SLICES = 1024


class SWGenerator(NetworkModule):
    """Learns a map from standard normal noise whose samples match the target in SW_p^p.

    A batch is the target, of shape (m, d): alone, first in a tuple, or in a dict with the keys ``target`` and
    ``target_weights``. Each rank draws its own noise, one row for each of its target rows.

    Args:
        dim: d.
        hidden: The default network's hidden widths. None takes the preset's.
        noise_dim: The noise's dimension. None is 8 for the paper's network, d + 1 up to 1,025 for "chain", and d, held
            between 8 and 512, for "standard".
        network: Your own map from noise to samples of any shape. With no preset it is used as it is, and is trained
            with the ``axes`` slicer, 256 slices and Adam. A number for ``lr``, or a ``momentum``, selects SGD.
        picture_shape: (C, H, W). A small convolutional network then makes pictures with values from 0 to 1, and is
            trained as your own would be. The noise has 64 dimensions by default.
        features: A frozen encoder, as ``SlicedFeatureLoss`` takes one, with your own ``network`` or a
            ``picture_shape``. SW then compares its features, with 1,024 slices. They are found once for the target.
            The encoder is not stored, and sampling does not need it.
        num_classes: Generate by class. Batches are then ``(rows, labels)``, with labels from 0, and samples meet only
            rows of their own class. Your network is called as ``network(noise, labels)``.

    ``preset="chain"`` starts from a mixture of Gaussians, and goes on as the translator's does. "standard" adds a
    network to the target's Gaussian, with learned slices and Adam. None is the paper's network, which starts near the
    first batch's mean. It may also be a ``Method`` of your own.

    The other arguments are as for ``ResidualTranslator``.
    """

    presets = GENERATOR_PRESETS
    map: Generation

    def __init__(
        self,
        dim: int = 512,
        hidden: Sequence[int] | None = None,
        *,
        noise_dim: int | None = None,
        network: nn.Module | None = None,
        picture_shape: Sequence[int] | None = None,
        features: FeatureEncoder | None = None,
        num_classes: int | None = None,
        **settings: Any,
    ) -> None:
        if picture_shape is not None:
            if network is not None:
                raise ValueError("picture_shape builds a network of its own; give only one of it and network=")
            noise_dim = 64 if noise_dim is None else noise_dim
            network = PictureNetwork(noise_dim, picture_shape, num_classes or 0)
        if features is not None and settings.get("num_slices") is None:
            settings["num_slices"] = _FEATURE_SLICES
        super().__init__(dim, hidden, network=network, num_classes=num_classes, **settings)
        self.noise_dim = self._method.noise_dim(dim) if noise_dim is None else noise_dim
        check_count("noise_dim", self.noise_dim)
        model = Generation(dim if self._method.coordinates else None, self.noise_dim, self.num_classes)
        self._build(model, network, [self.num_classes] if self.num_classes else [])
        self._keep_settings(noise_dim=self.noise_dim)
        if picture_shape is not None:
            self._own_objects.remove("network")
            self._keep_settings(picture_shape=picture_shape)
        self._feature_loss = []  # in a list, so that checkpoints are alike with it and without
        if features is not None:
            if self._method.coordinates is not None:
                raise ValueError("features= needs your own network= or a picture_shape=, and no preset")
            options: dict[str, Any] = {"num_slices": self.loss.num_slices, "p": self.loss.p, "seed": self.seed}
            self._feature_loss = [SlicedFeatureLoss(features, deepcopy(self.loss.slicer), **options)]
            self._own_objects.append("features")
            self._reads_all = True

    def _on_begun(self, training: Batch) -> None:
        for loss in self._feature_loss:
            labels = self.learner.body.conditions.labels(training.target_context)
            # A datamodule may have flattened its pictures.
            shape = self.sample(2, torch.Generator().manual_seed(0)).shape[1:]
            loss.fit(training.target.view(-1, *shape), labels, self.device)

    def clouds(self, batch: Any) -> CloudPair:
        if not self._feature_loss:
            return super().clouds(batch)
        (loss,), step = self._feature_loss, self._progress.batches
        rows = self._with_inputs(self._checked(batch))
        made = self.learner.moved(rows)
        if not loss.is_fitted:  # before a fit, as in Lightning's sanity check, this batch stands in for the target
            return CloudPair(*map(loss.encoder.rows, (made, rows.target.view(-1, *made.shape[1:]))))
        first, *_ = found = loss.train(self.training).clouds(
            made, self.learner.body.conditions.labels(rows.target_context), step
        )
        penalty = loss.of_places(found, step) if self.training and not self._session.is_measuring else None
        return CloudPair(first.x, first.y, None, None, penalty, first.x_labels, first.y_labels)

    @classmethod
    def _for_own_network(cls, preset: str | Method | None, momentum: float | None, settings: dict[str, Any]) -> Method:
        method = super()._for_own_network(preset, momentum, settings)
        if preset is not None:
            return method
        wants_sgd = momentum or settings.get("lr", "auto") != "auto"
        return replace(method, slicer="axes", num_slices=256, adam=None if wants_sgd else _ADAM)

    def sample(self, count: int, generator: torch.Generator | None = None, labels: Array | int | None = None) -> Tensor:
        """Draw ``count`` samples, of the classes ``labels`` if it has any. See ``Generation.sample``."""
        return self.map.sample(count, generator, labels)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        generator = derived_generator(self.seed, "predict", batch_idx, group.rank())
        given = self._given(batch)
        return self.sample(len(given.target), generator, given.target_context)

    def _given(self, batch: Any) -> Batch:
        nothing = torch.empty(0)
        if isinstance(batch, Mapping):
            given = Batch(nothing, named(batch, "target"), None, batch.get("target_weights"), None, batch.get("labels"))
        elif isinstance(batch, Batch):
            given = batch._replace(source=nothing, source_weights=None)
        elif isinstance(batch, list | tuple):
            given = Batch(nothing, batch[0], target_context=batch[1] if len(batch) > 1 else None)
        else:
            given = Batch(nothing, batch)
        return given if self.num_classes else given._replace(target_context=None)

    def _with_inputs(self, batch: Batch) -> Batch:
        return batch._replace(source=self.noise(len(batch.target), self.noise_dim), source_context=batch.target_context)
