"""Finding the SW terms of any training step, and reading its autograd graph. The callbacks are built on this."""

from sw_lightning.tracing._graph import Operator, gauss_newton, hessian, normalised_leaves, reached_leaves
from sw_lightning.tracing._probe import Probe
from sw_lightning.tracing._terms import Convention, Term, reported_term

__all__ = [
    "Convention",
    "Operator",
    "Probe",
    "Term",
    "gauss_newton",
    "hessian",
    "normalised_leaves",
    "reached_leaves",
    "reported_term",
]
