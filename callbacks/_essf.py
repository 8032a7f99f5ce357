"""The callback that undoes what slicing in R^d does to the learning rate."""

import math
from dataclasses import asdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from sw_lightning._common.checks import check_count, check_order, check_positive, check_share, choose
from sw_lightning._common.figures import spectrum_figure
from sw_lightning._common.modes import is_sharded
from sw_lightning.callbacks import _readouts as readouts
from sw_lightning.callbacks._base import EitherCallback, can_trace, log_figure, log_scalars
from sw_lightning.callbacks._collapse import Sighting, collapse_message, sighting_of
from sw_lightning.callbacks._optimizer_state import Policy, is_sgd
from sw_lightning.callbacks._probe import Probe
from sw_lightning.callbacks._strategies import ForeignModuleRate, OwnRate, ReportOnly, Strategy, TermScale
from sw_lightning.callbacks._terms import Convention, Term
from sw_lightning.callbacks._verdict import names
from sw_lightning.callbacks._watch import Estimate, Estimates, Samples, Watch, agreed_terms, held_losses
from sw_lightning.formats import FORMAT, migrated_callback_state
from sw_lightning.loss import LossRecord, SlicedWassersteinLoss
from sw_lightning.modules import SWModule
from sw_lightning.theory import DimensionEstimator, make_estimator

# An optimiser that steps only now and then is waited for, for this many batches.
_LONGEST_LOOK = 10
# Readouts take four more backward passes, so they grow rarer.
_FIRST_READING = 50
_LONGEST_READING = 800
_LEAST_READINGS = 3
# The closing lines come from these, counted back from the last step.
_LAST_READINGS = (1, 4, 7)
_LEAST_STEPS = 100
_SIGHTINGS = 40


class ESSFCallback(EitherCallback):
    """Multiplies SGD's rate by C_d / C_k for SW_p^p, or by its p-th root for the rooted SW_p. For p = 2 that is d / k.

    It watches a training step now and then, to find the clouds that the SW term compares, its p and root, and whether
    the loss has other terms. In someone else's module, it raises the rate no further than the measured curvature
    allows. With Adam, with other terms, or with no SW term found, it changes nothing unless an argument says so. With
    any optimiser it logs ``readouts``, and ends with advice from them. It also logs ``essf/rank_ratio``, the effective
    dimension of the term's moving cloud over its target's, and says once if rank or scale is being lost. It works under
    ``lightning.pytorch`` and ``pytorch_lightning``.

    Args:
        effective_dim: A fixed k, applied with no limit. None estimates it.
        ambient_dim: d. None reads it from the clouds.
        p: The loss's order. None finds it, and takes 2 if it cannot.
        root: Whether the loss takes the p-th root, as POT's does. None finds out, and takes False if it cannot.
        estimator: "participation", which None stands for, "variance", "rank", or a callable on a ``Spectrum``.
        mode: "rate" scales the optimiser's rate, even if the loss has other terms. "loss" scales the SW term alone,
            with any optimiser. None scales the rate if SW is the whole loss.
        lr: "auto" replaces SGD's rate by one from the measured curvature, with a schedule and the divergence guard.
        limit: False applies the whole factor, whatever the curvature and the other terms.
        samples: Estimate k from the batch: a key or index of it, or a function of it.
        loss: The one ``SlicedWassersteinLoss`` to follow, or its attribute name.
        optimizer: The index of the one optimiser to scale. None takes those that an SW term drives.
        interval: Batches between estimates. None is 50, and with no other argument it grows to 800.
        smoothing: The share of the old estimate that a new one keeps.
        max_samples: The most rows of a cloud, over all ranks, that an estimate uses.

    Raises:
        ValueError: If an argument names something that is not there, or leaves the samples or the optimiser in doubt.
    """

    _NOT_COPIED = ("_probe", "_strategy", "_followed")

    def __init__(
        self,
        effective_dim: float | None = None,
        ambient_dim: int | None = None,
        p: float | None = None,
        root: bool | None = None,
        *,
        estimator: str | DimensionEstimator | None = None,
        mode: str | None = None,
        lr: str | None = None,
        limit: bool = True,
        samples: Samples | None = None,
        loss: SlicedWassersteinLoss | str | None = None,
        optimizer: int | None = None,
        interval: int | None = None,
        smoothing: float = 0.7,
        max_samples: int = 1024,
    ) -> None:
        super().__init__()
        check_count("max_samples", max_samples, 2)
        check_share("smoothing", smoothing)
        if p is not None:
            check_order(p)
        if effective_dim is not None:
            check_positive("effective_dim", effective_dim)
        for name, count, least in (
            ("ambient_dim", ambient_dim, 1),
            ("optimizer", optimizer, 0),
            ("interval", interval, 1),
        ):
            if count is not None:
                check_count(name, count, least)
        self.mode = choose("mode", mode or "rate", ("rate", "loss"))
        if lr is not None and choose("lr", lr, ("auto",)) and self.mode == "loss":
            raise ValueError("lr='auto' sets the rate, and mode='loss' leaves it alone; give one of them")
        unlimited = effective_dim is not None or not limit
        self._policy = Policy(automatic=lr is not None, force=unlimited or mode is not None, limited=not unlimited)
        described = (ambient_dim, p, root, estimator, samples, optimizer)
        self._estimates = Estimates(
            effective_dim, ambient_dim, p, root, make_estimator(estimator or "participation"), smoothing, max_samples
        )
        uses_batch = self._policy.force or any(value is not None for value in described)
        self._watch = Watch(self._estimates, samples, interval, uses_batch)
        self._chosen_loss = loss
        self._chosen_optimizer = optimizer
        self._probe: Probe | None = None
        self._strategy: Strategy | None = None
        self._reset()

    def _reset(self) -> None:
        self._watch.reset()
        self._known: dict[int, Convention] = {}
        self._saved: dict[str, Any] = {"applied": None, "lanes": []}
        self._readouts: list[readouts.Readout] = []
        self._look_began: int | None = None
        self._read_at = 0
        self._has_found: bool | None = None
        self._drawn = False
        self._sightings: list[Sighting] = []
        self._has_warned = self._wants_sighting = False

    @property
    def effective_dim(self) -> float | None:
        """The current k, or None before the first estimate. Of several terms, that of the least factor."""
        leading = self._estimates.leading
        return self._estimates.fixed_k if leading is None else leading.effective_dim

    @property
    def ambient_dim(self) -> int | None:
        """That term's d."""
        leading = self._estimates.leading
        return self._estimates.fixed_d if leading is None else leading.ambient_dim

    @property
    def p(self) -> float | None:
        """That term's order."""
        return None if (leading := self._estimates.leading) is None else leading.p

    @property
    def root(self) -> bool | None:
        """Whether that term takes the p-th root."""
        return None if (leading := self._estimates.leading) is None else leading.root

    @property
    def multiplier(self) -> float:
        """The factor that is applied, the same on every rank. It is 1 while nothing is changed."""
        applied = self._saved["applied"] if self._strategy is None else self._strategy.applied
        return self._watch.factor() if applied is None else applied

    @property
    def readouts(self) -> dict[str, float]:
        """What the SW term lately contributed, in someone else's module. A figure that does not apply is left out.

        "gradient_share" is ``|g| / (|g| + |h|)``, for the term's gradient g and the other terms' h, and "angle" is
        between those, in degrees. "slice_noise_over_rows" compares the variances that its slices and its rows add to g.
        "over_floor" is the term over its value for random divisions of the pooled rows.
        """
        return readouts.recent(self._readouts)

    @property
    def saw_collapse(self) -> bool:
        """Whether it has said that the term's moving cloud is losing rank or scale."""
        return self._has_warned

    def scale(self, term: Tensor) -> Tensor:
        """In ``mode="loss"``, multiply an SW term by hand. The callback then scales no term by itself."""
        if self.mode != "loss":
            raise ValueError("scale() would apply the multiplier twice; it is for mode='loss'")
        if isinstance(self._strategy, TermScale):
            return self._strategy.scale(term, self._probe)
        return term * self.multiplier

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._reset()  # a checkpoint's state is loaded after this
        if self._acts_on_rate(pl_module) and any(hasattr(callback, "lr_find") for callback in trainer.callbacks):  # type: ignore[attr-defined]
            rank_zero_warn(
                "Lightning's rate finder runs without ESSFCallback, so it suggests an effective rate. "
                "Divide that by the callback's multiplier, or train without the callback."
            )

    def _acts_on_rate(self, pl_module: LightningModule) -> bool:
        return self.mode == "rate" and (isinstance(pl_module, SWModule) or not self._policy.limited)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._let_go()
        held = held_losses(pl_module, self._chosen_loss)
        optimizers = trainer.optimizers
        chosen = self._chosen_optimizer
        if chosen is not None and chosen >= len(optimizers):
            raise ValueError(f"optimizer={chosen} is out of range; the model's optimisers are {names(optimizers)}")
        if isinstance(pl_module, SWModule):
            if self.mode == "loss" and pl_module.lr == "auto" and is_sgd(optimizers[0]):
                raise ValueError("this module's loss has one term, so lr='auto' needs ESSFCallback(mode='rate')")
            if self._policy.automatic and pl_module.lr != "auto":
                raise ValueError(f"ESSFCallback(lr='auto') contradicts the module's lr={pl_module.lr}; give only one")
        self._followed = None if self._chosen_loss is None else held[0].slicer
        self._first_batch = self._watch.batches
        self._last_step = trainer.estimated_stepping_batches
        self._strategy = self._strategy_for(trainer, pl_module, held)

    def _strategy_for(self, trainer: Trainer, module: LightningModule, held: list[SlicedWassersteinLoss]) -> Strategy:
        if self.mode == "loss":
            return TermScale(self._watch, trainer, held)
        if isinstance(module, SWModule):
            return OwnRate(self._watch, trainer, held)
        if is_sharded(trainer.strategy.model or module):
            return ReportOnly(self._watch, trainer, held)
        return ForeignModuleRate(self._watch, trainer, self._policy, self._chosen_optimizer, self._saved["lanes"])

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._close_probe()
        watch = self._watch
        strategy = self._strategy
        assert strategy is not None
        watch.device = pl_module.device
        watch.batch, is_allowed = (
            batch,
            isinstance(pl_module, SWModule) or can_trace(trainer, watch.batches - self._first_batch),
        )
        is_due = (watch.batches >= watch.look_at or strategy.wants_look) and is_allowed
        strategy.start_batch(begins_look := is_due and self._look_began is None)
        self._look_began = watch.batches if begins_look else self._look_began
        is_closing = self._last_step >= _LEAST_STEPS and self._last_step - trainer.global_step in _LAST_READINGS
        self._wants_sighting = is_due or is_closing
        self._read_at = watch.batches if is_closing else self._read_at
        self._is_acting = is_due or (strategy.watches_every_step and is_allowed)
        if self._is_acting or is_closing:
            on_terms = self._on_terms if strategy.traces else None
            self._probe = Probe(self._on_record, on_terms, self._known, strategy.needs_curvature)

    def _on_record(self, record: LossRecord) -> Tensor | None:
        assert self._strategy is not None
        if not self._strategy.traces and self._followed in (None, record.slicer):
            self._sight(record)
        return self._strategy.on_record(record) if self._is_acting else None

    def _sight(self, record: LossRecord) -> None:
        if self._wants_sighting and (found := sighting_of(record, self._watch.batches)) is not None:
            self._sightings = [*self._sightings[:1], *self._sightings[1:][-_SIGHTINGS:], found]
            assert self._strategy is not None
            log_scalars(self._strategy.trainer, {"essf/rank_ratio": found.rank_ratio})
            self._warn_of_collapse(has_ended=False)
        self._wants_sighting = False

    def _warn_of_collapse(self, has_ended: bool) -> None:
        if not self._has_warned and (message := collapse_message(self._sightings, has_ended)):
            self._has_warned = True
            rank_zero_info(f"ESSFCallback: {message}")

    def _on_terms(self, loss: Tensor, terms: list[Term]) -> None:
        watch = self._watch
        strategy = self._strategy
        assert strategy is not None
        terms = agreed_terms([term for term in terms if self._followed in (None, term.record.slicer)], loss.device)
        if self._is_acting:
            watch.measure(terms)
        if terms:
            self._sight(terms[0].record)
        found = None
        if terms and watch.batches >= self._read_at:
            self._read_at = watch.batches + min(max(_FIRST_READING, watch.batches), _LONGEST_READING)
            found = readouts.read(loss, terms, strategy.parameters())
        if self._is_acting:
            strategy.on_terms(loss, terms)
        if found is not None:
            found = found._replace(log_ratio=found.log_ratio + math.log(strategy.gradient_factor))
            self._readouts.append(found)
            log_scalars(strategy.trainer, {f"essf/{name}": value for name, value in readouts.recent([found]).items()})

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._strategy is not None:
            self._strategy.before_backward(loss)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._strategy is not None:
            self._strategy.before_step(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Any, batch_idx: int
    ) -> None:
        watch = self._watch
        strategy = self._strategy
        problem = None if self._probe is None else self._probe.problem
        assert strategy is not None
        self._close_probe()
        strategy.end_batch(last=trainer.global_step == trainer.max_steps or trainer.should_stop)
        began = self._look_began
        if began is not None and (watch.batches + 1 - began >= _LONGEST_LOOK or strategy.has_seen_enough()):
            # A term may start late, so the lack of one is not announced at once.
            if watch.has_terms or watch.uses_batch or problem or watch.batches >= _LONGEST_LOOK:
                self._announce(strategy, problem)
            watch.plan_next_look(strategy.early_looks())
            self._look_began = None
        watch.batches = watch.batches + 1
        if self._has_found is not None:  # until then, the verdict may need it
            watch.batch = None
        if watch.batches == 1 or watch.batches % max(1, trainer.log_every_n_steps) == 0:  # type: ignore[attr-defined]
            self._log(trainer, strategy)
            if not self._drawn:
                self._draw(trainer)

    def _announce(self, strategy: Strategy, problem: str | None) -> None:
        """Once, and again only if a term turns up later."""
        watch = self._watch
        estimated = bool(self._estimates.by_kind)
        has_found = watch.has_terms or (watch.uses_batch and estimated)
        if self._has_found not in (True, has_found) and (estimated or not watch.has_terms):
            self._has_found = has_found
            strategy.announce(has_found, problem)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_probe()  # a module can skip the rest of an epoch, and with it the batch's end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (strategy := self._strategy) is None:
            return
        strategy.end_batch(last=True)
        if self._look_began is not None or self._has_found is None:
            self._announce(strategy, None)
        self._log(trainer, strategy)
        self._draw(trainer)
        if len(self._readouts) >= _LEAST_READINGS and (lines := readouts.closing_lines(self.readouts)):
            rank_zero_info(f"ESSFCallback: {lines}")
        self._warn_of_collapse(has_ended=True)
        self._let_go()

    def _close_probe(self) -> None:
        if self._probe is not None:
            self._probe.close()
        self._probe = None

    def _let_go(self) -> None:
        self._close_probe()
        if self._strategy is not None:
            self._strategy.close()
        self._saved = self._strategys_state()
        self._strategy = None
        self._watch.batch = None

    def _strategys_state(self) -> dict[str, Any]:
        strategy = self._strategy
        if strategy is None:
            return self._saved
        return {"applied": strategy.applied, "lanes": strategy.states()}

    def _log(self, trainer: Trainer, strategy: Strategy) -> None:
        if (leading := self._estimates.leading) is None:
            return
        scalars = {"essf/k": leading.effective_dim, "essf/factor": leading.scaling, "essf/multiplier": self.multiplier}
        log_scalars(trainer, scalars | ({} if (rate := strategy.applied_lr()) is None else {"essf/effective_lr": rate}))

    def _draw(self, trainer: Trainer) -> None:
        spectrum = self._estimates.spectrum
        k = self.effective_dim
        if spectrum is not None and k is not None and 0 < spectrum.trace < math.inf:
            self._drawn = True
            log_figure(trainer, "essf/spectrum", lambda: spectrum_figure(spectrum.eigenvalues, k))

    def state_dict(self) -> dict[str, Any]:
        watch = self._watch
        estimates = {kind: asdict(estimate) for kind, estimate in self._estimates.by_kind.items()}
        own = {"batches": watch.batches, "look_at": watch.look_at, "has_terms": watch.has_terms, "estimates": estimates}
        own |= {"sightings": list(map(list, self._sightings)), "has_warned": self._has_warned}
        return {"format": FORMAT, "readouts": list(map(list, self._readouts)), **own, **self._strategys_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        estimates = self._estimates
        watch = self._watch
        state = migrated_callback_state(state_dict, *estimates.convention(None))
        watch.batches = state["batches"]
        self._saved = {name: state[name] for name in ("applied", "lanes")}
        self._readouts = list(map(readouts.Readout._make, state["readouts"]))
        self._sightings = list(map(Sighting._make, state["sightings"]))
        self._has_warned = state["has_warned"]
        saved = {kind: Estimate(**values) for kind, values in state["estimates"].items()}
        # Dimensions that the user has changed since the checkpoint win over it.
        if saved and all(
            estimates.fixed_k in (None, one.effective_dim) and estimates.fixed_d in (None, one.ambient_dim)
            for one in saved.values()
        ):
            estimates.by_kind = saved
            watch.look_at = state["look_at"]
            watch.has_terms = state["has_terms"]
