"""The callback that undoes what slicing in R^d does to the learning rate."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sw_lightning import _distributed as group
from sw_lightning._checks import as_tensor, check_count, check_order, check_positive, choose
from sw_lightning._figures import spectrum_figure
from sw_lightning.callbacks._base import EitherCallback, log_figure, log_scalars
from sw_lightning.callbacks._discovery import Samples, find_loss, find_optimizer, find_samples
from sw_lightning.callbacks._rate_hooks import ScaledSteps
from sw_lightning.loss import SlicedWassersteinLoss
from sw_lightning.theory import DimensionEstimator, Spectrum, essf
from sw_lightning.theory._dimension import estimate, make_estimator
from sw_lightning.theory._scaling import measured_scaling

_STATE_FORMAT = 1


class ESSFCallback(EitherCallback):
    """Multiplies SGD's rate by C_d / C_k for SW_p^p, or by its p-th root for the rooted SW_p. For p = 2 that is d / k.

    Works under ``lightning.pytorch`` and ``pytorch_lightning``. If the model holds a ``SlicedWassersteinLoss``, the
    clouds, p, root and slicer are read from it. Otherwise samples come from the batch.

    Args:
        effective_dim: A fixed k. None estimates it.
        ambient_dim: d. None reads it from the samples.
        p: The order of a loss that is not ours.
        root: Whether a loss that is not ours takes the p-th root, as POT's does.
        estimator: "participation", "variance", "rank", or a callable on a ``Spectrum``.
        mode: "rate" scales the optimiser's rate. "loss" scales the SW term alone, for when it is one of several.
        samples: Where the samples are: a key or index of the batch, or a function of the batch.
        loss: The ``SlicedWassersteinLoss``, or its attribute name, when the model holds several.
        optimizer: The optimiser's index, when the model has several.
        interval: Batches between estimates.
        smoothing: The share of the old estimate that a new one keeps.
        max_samples: The most rows of a cloud, over all ranks, that an estimate uses.

    Attributes:
        effective_dim: The current k, or None before the first estimate.
        multiplier: The current factor, the same on every rank. It is 1 while k is unknown or the optimiser is not SGD.
    """

    def __init__(
        self,
        effective_dim: float | None = None,
        ambient_dim: int | None = None,
        p: float = 2,
        root: bool = False,
        *,
        estimator: str | DimensionEstimator = "participation",
        mode: str = "rate",
        samples: Samples | None = None,
        loss: SlicedWassersteinLoss | str | None = None,
        optimizer: int | None = None,
        interval: int = 50,
        smoothing: float = 0.7,
        max_samples: int = 1024,
    ) -> None:
        check_order(p)
        check_count("interval", interval)
        check_count("max_samples", max_samples, 2)
        if effective_dim is not None:
            check_positive("effective_dim", effective_dim)
        if ambient_dim is not None:
            check_count("ambient_dim", ambient_dim)
        if optimizer is not None:
            check_count("optimizer", optimizer, 0)
        if not 0 <= smoothing < 1:
            raise ValueError(f"smoothing must be at least 0 and below 1, got {smoothing!r}")
        self.mode = choose("mode", mode, ("rate", "loss"))
        self._fixed_k, self._fixed_d, self._foreign = effective_dim, ambient_dim, (p, root)
        self._estimator = make_estimator(estimator)
        self._samples, self._chosen_loss, self._chosen_optimizer = samples, loss, optimizer
        self._interval, self._smoothing, self._max_samples = interval, smoothing, max_samples
        self._loss: SlicedWassersteinLoss | None = None
        self._loss_hook: RemovableHandle | None = None
        self._steps: ScaledSteps | None = None
        self._reset()

    def _reset(self) -> None:
        self.effective_dim = None if self._fixed_k is None else float(self._fixed_k)
        self.ambient_dim = self._fixed_d
        self._scaling: float | None = None
        if self._fixed_k is not None and self._fixed_d is not None:
            self._scaling = essf(self._fixed_d, self._fixed_k, self._foreign[0])
        self._batches = self._due_at = self._estimates = 0
        self._spectrum: Spectrum | None = None
        self._batch_clouds: list[Tensor] = []
        self._applies, self._announced, self._used, self._drawn = True, False, False, False

    @property
    def multiplier(self) -> float:
        if self._scaling is None or not self._applies:
            return 1.0
        p, root = self._convention
        return self._scaling ** (-1 / p if root else -1)

    @property
    def _convention(self) -> tuple[float, bool]:
        return self._foreign if self._loss is None else (self._loss.p, self._loss.root)

    def scale(self, term: Tensor) -> Tensor:
        """In ``mode="loss"``, multiply an SW term that is not ours. A ``SlicedWassersteinLoss`` is scaled unasked."""
        if self.mode != "loss" or self._loss is not None:
            raise ValueError("scale() would apply the multiplier twice; it is for mode='loss' with a loss of your own")
        self._used = True
        return term * self.multiplier

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._reset()  # a checkpoint's state is loaded after this
        if self.mode == "rate" and any(hasattr(callback, "lr_find") for callback in trainer.callbacks):
            rank_zero_warn(
                "Lightning's rate finder runs without ESSFCallback, so it suggests an effective rate. "
                "Divide that by the callback's multiplier, or train without the callback."
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._remove_hooks()
        self._loss = find_loss(pl_module, self._chosen_loss)
        if self._loss is not None:
            self._loss_hook = self._loss.register_forward_hook(self._after_loss, with_kwargs=True)
        if self.mode == "loss":
            return
        optimizer = find_optimizer(trainer.optimizers, self._chosen_optimizer)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError("LBFGS chooses its own step length; remove ESSFCallback, or train with SGD")
        self._applies = isinstance(optimizer, torch.optim.SGD | torch.optim.ASGD)
        if not self._applies:
            rank_zero_warn(
                f"ESSFCallback leaves the rate of {type(optimizer).__name__} alone: the scaling holds for SGD, and "
                "Adam-like optimisers cancel it. Use SGD, or mode='loss' to weight the SW term against others."
            )
        self._steps = ScaledSteps(optimizer, lambda: self.multiplier)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._steps is not None:
            self._steps.restore()  # a step that raised, and was caught, never reached its post-hook
        if self._batches < self._due_at or (self._loss is not None and self._samples is None):
            return
        if self._samples is None and None not in (self._fixed_k, self._fixed_d):
            self._announce("the given dimensions")
            return
        with torch.no_grad():
            clouds = find_samples(batch, self._samples, self._fixed_d)
        if self._loss is None:
            self._refresh(list(clouds.values()), " and ".join(clouds))
        else:
            self._batch_clouds = list(clouds.values())

    @torch.compiler.disable
    def _after_loss(self, loss: nn.Module, args: Any, kwargs: dict[str, Any], value: Tensor) -> Tensor | None:
        if not (loss.training and value.requires_grad):
            return None
        self._used = True
        if self._batches >= self._due_at:
            clouds = [as_tensor(cloud) for cloud in (*args[:2], *(kwargs[key] for key in "xy" if key in kwargs))]
            # The moving cloud may be an untrained network's output, which is noise of full rank.
            trained = group.gather_integers([cloud.requires_grad for cloud in clouds], value.device)
            fixed = [cloud for cloud, flags in zip(clouds, zip(*trained, strict=True), strict=True) if not any(flags)]
            source = "samples=" if self._batch_clouds else "the model's SlicedWassersteinLoss"
            self._refresh(self._batch_clouds or fixed or clouds, source)
            self._batch_clouds = []
        return value * self.multiplier if self.mode == "loss" else None

    def _refresh(self, clouds: Sequence[Tensor], source: str) -> None:
        spectrum = Spectrum(*(group.global_sample(cloud.detach(), self._max_samples) for cloud in clouds))
        k = self._fixed_k or estimate(spectrum, self._estimator)
        k = group.agreed(k or 0.0, clouds[0].device)
        if not k:  # no spread, or not finite: keep the last estimate and try again on the next batch
            return
        self.ambient_dim = self._fixed_d or spectrum.dim
        self.effective_dim = self._fixed_k or self._smoothed(self.effective_dim, min(k, self.ambient_dim))
        self._scaling = group.agreed(
            self._slicing_factor(spectrum, self.ambient_dim, self.effective_dim), clouds[0].device
        )
        self._spectrum, self._due_at = spectrum, self._batches + self._interval
        self._estimates += 1
        self._announce(source)

    def _smoothed(self, old: float | None, new: float) -> float:
        return new if old is None or not self._estimates else self._smoothing * old + (1 - self._smoothing) * new

    def _slicing_factor(self, spectrum: Spectrum, d: int, k: float) -> float:
        p, _ = self._convention
        uniform = essf(d, k, p)
        if self._loss is None or self._loss._last_slices is None:
            return uniform
        stated = self._loss.slicer.scaling(d, k, p)
        if stated is not None:
            check_positive(f"{type(self._loss.slicer).__name__}.scaling()", stated)
            return stated
        measured = measured_scaling(spectrum, k, *self._loss._last_slices, p)
        return self._smoothed(self._scaling, min(measured, 1.0) if measured > uniform else uniform)

    def _announce(self, source: str) -> None:
        if not self._announced:
            self._announced = True
            p, root = self._convention
            rank_zero_info(
                f"ESSFCallback: k = {self.effective_dim:.3g} of d = {self.ambient_dim} from {source}, with p = {p:g} "
                f"and {'the' if root else 'no'} root. The {'SW term' if self.mode == 'loss' else 'rate'} is "
                f"multiplied by {self.multiplier:.3g}."
            )

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._batches += 1
        if self._batches == 1 or self._batches % max(1, trainer.log_every_n_steps) == 0:
            self._log(trainer)
            if not self._drawn:
                self._draw(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._used or (not self._announced and self._batches == 0):
            return
        self._used = True
        if self._loss is not None and not self._estimates:
            rank_zero_warn(
                "The model's SlicedWassersteinLoss was not used in training, so ESSFCallback had nothing to measure. "
                "If another loss trains the model, remove the unused one or hold it outside the model."
            )
        elif self._loss is None and self.mode == "loss":
            rank_zero_warn(
                "ESSFCallback(mode='loss') scaled nothing; pass your SW term through the callback's scale()."
            )

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer)
        self._draw(trainer)
        self._remove_hooks()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._remove_hooks()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._remove_hooks()

    def _remove_hooks(self) -> None:
        for hook in (self._loss_hook, self._steps):
            if hook is not None:
                hook.remove()
        self._loss_hook = self._steps = None

    def _log(self, trainer: Any) -> None:
        if self.effective_dim is None or self._scaling is None:
            return
        scalars = {"essf/k": self.effective_dim, "essf/factor": self._scaling, "essf/multiplier": self.multiplier}
        if self._steps is not None and self._steps.applied_rate is not None:
            scalars["essf/effective_lr"] = float(self._steps.applied_rate)
        log_scalars(trainer, scalars)

    def _draw(self, trainer: Any) -> None:
        spectrum, k = self._spectrum, self.effective_dim
        if spectrum is not None and k is not None and 0 < spectrum.trace < float("inf"):
            self._drawn = True
            log_figure(trainer, "essf/spectrum", lambda: spectrum_figure(spectrum.eigenvalues, k))

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": _STATE_FORMAT,
            "effective_dim": None if self.effective_dim is None else float(self.effective_dim),
            "ambient_dim": None if self.ambient_dim is None else int(self.ambient_dim),
            "scaling": None if self._scaling is None else float(self._scaling),
            "batches": self._batches,
            "due_at": self._due_at,
            "estimates": self._estimates,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._batches = state_dict["batches"]
        saved = (state_dict["effective_dim"], state_dict["ambient_dim"])
        # Dimensions that the user has changed since the checkpoint win over it.
        if self._fixed_k in (None, saved[0]) and self._fixed_d in (None, saved[1]):
            self.effective_dim, self.ambient_dim = saved
            self._scaling, self._due_at = state_dict["scaling"], state_dict["due_at"]
            self._estimates = state_dict["estimates"]
