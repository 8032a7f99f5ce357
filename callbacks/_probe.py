"""One observed training step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sw_lightning._common.numerics import full_precision
from sw_lightning._common.paths import first_line
from sw_lightning.callbacks._terms import Convention, Term, graph_nodes, reported_term, traced_terms
from sw_lightning.callbacks._tracer import Tracer
from sw_lightning.loss import LossRecord, watch_losses

_eager_users: list[ExitStack] = []


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code hides its products and has no second derivative. Callbacks' probes may end in any order."""
    _eager_users.append(stack := ExitStack())
    if len(_eager_users) == 1:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
    try:
        yield
    finally:
        _eager_users.pop().close()


class Probe:
    """Finds the SW terms of each loss that is differentiated, from its creation until ``close``.

    Args:
        on_record: Told of each evaluation of our own loss that takes a gradient. It may return a new value.
        on_backward: Given each loss and its terms, just before the backward pass. None traces nothing.
        known: The p and root of the traced terms, by d. It is added to.
        second_order: Compute attention in plain operations, since the fused kernels have no second derivative.

    Attributes:
        problem: What went wrong while a graph was examined, if anything did. That never stops training.
    """

    def __init__(
        self,
        on_record: Callable[[LossRecord], Tensor | None],
        on_backward: Callable[[Tensor, list[Term]], object] | None,
        known: dict[int, Convention],
        second_order: bool = False,
    ) -> None:
        self._on_record = on_record
        self._on_backward = on_backward
        self._known = known
        self._reported: list[Term] = []
        self.problem: str | None = None
        self._tracer = Tracer(self._before_backward)
        self._contexts = ExitStack()
        self._contexts.enter_context(watch_losses(self._watch))
        if on_backward is not None:
            self._contexts.enter_context(_uncompiled())
            if second_order:
                self._contexts.enter_context(sdpa_kernel(SDPBackend.MATH))
            self._contexts.enter_context(self._tracer)

    def close(self) -> None:
        self._tracer.is_active = False
        self._tracer.sorted = []
        self._tracer.compared = []
        self._reported = []
        self._contexts.close()

    def _watch(self, record: LossRecord) -> Tensor | None:
        if not record.value.requires_grad:
            return None
        if self._on_backward is not None:
            self._reported.append(reported_term(record))
        with self._tracer.paused():
            return self._on_record(record)

    def terms_of(self, loss: Tensor) -> list[Term]:
        with self._tracer.paused(), torch.enable_grad(), full_precision(loss.device):
            nodes = graph_nodes([loss])
            terms = [term for term in self._reported if term.record.value.grad_fn in nodes]
            try:
                terms += traced_terms(self._tracer, loss.sum(), self._reported, self._known)
            except RuntimeError as error:
                self.problem = first_line(error)
        return terms

    def _before_backward(self, loss: Tensor) -> None:
        if self._on_backward is not None and loss.requires_grad:
            with torch.enable_grad(), full_precision(loss.device):
                self._on_backward(loss.sum(), self.terms_of(loss))
