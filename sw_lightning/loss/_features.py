"""SW in the features of a frozen encoder."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import as_tensor, check_count, checked_labels
from sw_lightning._common.random import derived_generator, derived_seed
from sw_lightning.loss._module import SlicedWassersteinLoss
from sw_lightning.loss._whitening import Whitening
from sw_lightning.slicers import Slicer, make_slicer

FeatureEncoder = Callable[[Tensor], Any]


class Frozen:
    """Runs an encoder in eval mode on its inputs' device. It is no module, so no optimiser or checkpoint finds it."""

    def __init__(self, encoder: FeatureEncoder) -> None:
        if not callable(encoder):
            raise TypeError(f"the encoder must be a module or a function of a batch, got {type(encoder).__name__}")
        self._encoder = encoder.requires_grad_(False) if isinstance(encoder, nn.Module) else encoder

    def __call__(self, batch: Tensor) -> list[Tensor]:
        """Each of its outputs, as (rows, places, features)."""
        if isinstance(self._encoder, nn.Module):
            self._encoder.eval().to(batch.device)
            batch = batch.to(next(self._encoder.parameters(), batch).dtype)
        found = self._encoder(batch)
        parts = list(found.values()) if isinstance(found, Mapping) else [found] if isinstance(found, Tensor) else found
        if not all(isinstance(part, Tensor) and part.ndim > 1 and len(part) == len(batch) for part in parts):
            raise ValueError(
                "the encoder must give a tensor, or several, of shape (n, C), (n, places, C) or (n, C, H, W)"
            )
        return [part.flatten(2).mT if part.ndim > 3 else part.view(len(part), -1, part.shape[-1]) for part in parts]

    def device_or(self, default: torch.device) -> torch.device:
        weights = self._encoder.parameters() if isinstance(self._encoder, nn.Module) else ()
        return next((weight.device for weight in weights), default)

    @torch.no_grad()
    def rows(self, batch: Tensor, at_once: int = 256) -> Tensor:
        """One row for each input: all outputs side by side, each averaged over its places."""
        return torch.cat([_pooled(self(part)) for part in batch.split(at_once)])


def _pooled(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([one.float().mean(1) for one in maps], dim=1)


class FeatureClouds(NamedTuple):
    """Whitened features of made and of real inputs, and their labels if they have any."""

    x: Tensor
    y: Tensor
    x_labels: Tensor | None
    y_labels: Tensor | None


class SlicedFeatureLoss(nn.Module):
    """SW_p^p (no root) between a frozen encoder's features of made inputs and of real ones, as ``loss(made)``.

    It is a sum of terms. The first has one row for each input, with all features averaged over their places. Each
    feature map adds a term whose rows are some of its places. Every term's features are partly whitened, to a mean
    variance of 1. In a process group each term is that of the global batch, and every rank must call ``fit`` and the
    loss.

    The encoder stays in eval mode, and its weights take no gradient. Neither it nor the target's features are in
    ``parameters()`` or the ``state_dict``, so call ``fit`` again after loading a checkpoint.

    Args:
        encoder: Gives a tensor, or a list or dict of several, of shape (n, C), (n, places, C) or (n, C, H, W).
        slicer: A ``Slicer`` or its name. Each term gets a copy.
        num_slices: L, for each term.
        places: How many of a feature map's places each input gives.
        memory: The most bytes that the target's features take. Past that, a random sample of them is kept.
        seed: Chooses the places, the target's rows and the slices.
        settings: ``p``, ``sync`` or ``backend``, as for ``SlicedWassersteinLoss``.
    """

    def __init__(
        self,
        encoder: FeatureEncoder,
        slicer: str | Slicer = "sw",
        *,
        num_slices: int = 256,
        places: int = 8,
        memory: int = 2**29,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__()
        check_count("places", places)
        check_count("memory", memory)
        self.encoder = Frozen(encoder)
        self._places, self._memory, self._seed = places, memory, seed
        self._unused = [SlicedWassersteinLoss(make_slicer(slicer), num_slices=num_slices, seed=seed, **settings)]
        self.first_term = deepcopy(self._unused[0])
        self._later_terms: list[SlicedWassersteinLoss] = []
        self._whitenings: list[Whitening] = []
        self._banks: list[Tensor] = []
        self._labels: Tensor | None = None

    @property
    def is_fitted(self) -> bool:
        return bool(self._banks)

    def _views(self, batch: Tensor, generator: torch.Generator) -> list[Tensor]:
        maps = self.encoder(batch)
        views = [_pooled(maps)[:, None]]
        for one in (one for one in maps if one.shape[1] > 1):
            chosen = torch.rand(len(one), one.shape[1], generator=generator).argsort(1)[:, : self._places]
            views.append(
                one.gather(1, chosen.to(one.device, non_blocking=True)[..., None].expand(-1, -1, one.shape[2]))
            )
        return views

    @torch.no_grad()
    def fit(self, real: Tensor | Iterable[Any], labels: Tensor | None = None, device: Any = None) -> Self:
        """Find the target's features once.

        Args:
            real: A tensor of inputs, or a loader of ``inputs`` or of ``(inputs, labels)``, which is read once.
            labels: For a tensor, each input's class, if the loss will be given labels.
            device: Where the encoder runs. None is where its weights are, or else the inputs.
        """
        if hasattr(real, "shape"):
            given: list[Any] = [part for part in (real, labels) if part is not None]
            real = zip(*(as_tensor(part).split(256) for part in given), strict=True)
        generator = derived_generator(self._seed, "target", group.rank())
        kept: list[list[Tensor]] = []
        size, highest = 0, 1.0
        for batch in real:
            inputs, *known = batch if isinstance(batch, list | tuple) else [batch]
            views = self._views(inputs.to(device or self.encoder.device_or(inputs.device)), generator)
            keys = torch.rand(len(inputs), generator=generator)
            kept.append([part[keys <= highest] for part in (keys, *(view.float() for view in views), *known[:1])])
            size += sum(part.nbytes for part in kept[-1])
            if size > self._memory:
                kept = [_sampled(kept, self._memory // 2)]
                size, highest = sum(part.nbytes for part in kept[0]), kept[0][0].max().item()
        if not kept:
            raise ValueError("the target has no rows; check the loader")
        parts = _sampled(kept, self._memory)[1:]
        self._labels = parts.pop() if known else None
        if not all(bank.isfinite().all() for bank in parts):
            raise ValueError("the target's features hold NaN or infinite values; check the inputs and the encoder")
        self._whitenings = [Whitening(bank.shape[2], bank.shape[2]).to(bank.device) for bank in parts]
        for whitening, bank in zip(self._whitenings, parts, strict=True):
            whitening.fit(bank.flatten(0, 1))
        self._banks = [whitening(bank) for whitening, bank in zip(self._whitenings, parts, strict=True)]
        self._later_terms = [deepcopy(self._unused[0]) for _ in parts[1:]]
        return self

    def clouds(self, made: Tensor, labels: Tensor | None = None, step: int | None = None) -> list[FeatureClouds]:
        """What each term compares. ``step`` chooses the rows and the places, and None counts the loss's own calls."""
        if not self.is_fitted:
            raise ValueError("the target's features are not known yet; call fit(real) first")
        if labels is not None and self._labels is None:
            raise ValueError("the target has no labels; give them to fit as well")
        step = self.first_term.calls if step is None else step
        generator = derived_generator(self._seed, step, self.training, group.rank())
        # The target needs no pass through the encoder, so more of it is cheap, and lowers the loss's floor.
        index = torch.randperm(len(self._banks[0]), generator=generator)[: 4 * len(made)]
        found = []
        for place, view in enumerate(self._views(made, generator)):
            self._banks[place] = bank = self._banks[place].to(made.device)
            rows = index[: len(made)] if place else index
            x = self._whitenings[place].to(made.device)(view.flatten(0, 1).float())
            both = [None, None] if labels is None else [checked_labels("made", labels, view[:, 0]), self._labels[rows]]  # type: ignore[index]
            repeated = (None if own is None else own.to(made.device).repeat_interleave(view.shape[1]) for own in both)
            found.append(FeatureClouds(x, bank[rows.to(made.device, non_blocking=True)].flatten(0, 1), *repeated))
        return found

    def of_places(self, clouds: Sequence[FeatureClouds], step: int) -> Tensor | None:
        """The sum of the terms after the first, or None if there are none."""
        values = []
        for place, (term, own) in enumerate(zip(self._later_terms, clouds[1:], strict=True)):
            term.train(self.training).reseed(derived_seed(self._seed, place, step), restart=True)
            values.append(term(own.x, own.y, x_labels=own.x_labels, y_labels=own.y_labels))
        return torch.stack(values).sum() if values else None

    def forward(self, made: Tensor, labels: Tensor | None = None) -> Tensor:
        """For inputs of the shape that the encoder takes. With ``labels`` (n,), they meet only their own class."""
        step = self.first_term.calls
        first, *_ = clouds = self.clouds(made, labels, step)
        value = self.first_term(first.x, first.y, x_labels=first.x_labels, y_labels=first.y_labels)
        return value if (later := self.of_places(clouds, step)) is None else value + later


def _sampled(batches: list[list[Tensor]], memory: int) -> list[Tensor]:
    """The rows with the lowest random keys that fit. The keys come first in each batch."""
    parts = [torch.cat(part) for part in zip(*batches, strict=True)]
    count = max(2, memory * len(parts[0]) // sum(part.nbytes for part in parts))
    return parts if count >= len(parts[0]) else [part[parts[0].argsort()[:count].to(part.device)] for part in parts]
