"""Busemann functions in Wasserstein space (Bonet, Cazelles, Drumetz and Courty, 2025).

For a geodesic ray mu_t of speed k, ``B(nu) = lim (W_2(mu_t, nu) - k t)`` as t grows. It is rooted like W_2, and
1-Lipschitz for it. Every function here takes the ray as its measures at t = 0 and t = 1, at any speed.
"""

from sw_lightning.busemann._discrete import busemann_1d, busemann_1d_gaussian, busemann_discrete, geodesic, is_ray
from sw_lightning.busemann._gaussian import Gaussian, busemann_gaussian, gaussian_geodesic, is_gaussian_ray

__all__ = [
    "Gaussian",
    "busemann_1d",
    "busemann_1d_gaussian",
    "busemann_discrete",
    "busemann_gaussian",
    "gaussian_geodesic",
    "geodesic",
    "is_gaussian_ray",
    "is_ray",
]
