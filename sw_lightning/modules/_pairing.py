"""Pairing source rows with target rows, by exact transport plans within blocks."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.progress import tracked


def partners(source: Tensor, target: Tensor, block: int, rounds: int, device: torch.device) -> Tensor:
    """For each source row (n, d), the index of a target row (n, d), such that their inner products are large.

    The first round pairs random blocks. Each later one pairs nearby pairs again, which can only lower the cost, and
    approaches the plan of all rows. Every rank must hold the same rows. The ranks and their threads share the blocks.
    """
    chosen = torch.arange(len(source))

    def paired(rows: Tensor) -> Tensor:
        return chosen[rows][_assignment(source[rows], target[chosen[rows]])]

    for index in range(rounds):
        blocks = _nearby(source + target[chosen], block) if index else list(chosen.chunk(-(-len(source) // block)))
        own = blocks[group.rank() :: group.world_size()]
        found = torch.zeros_like(chosen)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for rows, theirs in zip(own, tracked("pairing rows", threads.map(paired, own), len(own)), strict=True):
                found[rows] = theirs
        chosen = group.sum_over_ranks(found.to(device)).cpu() if group.world_size() > 1 else found
    return chosen


def _assignment(source: Tensor, target: Tensor) -> Tensor:
    import ot  # slow to import

    products = ((source - source.mean(0)) @ (target - target.mean(0)).T).double()
    costs = (products.max() - products) / products.std(correction=0).clamp_min(1e-30)
    return torch.from_numpy(ot.emd([], [], costs.numpy(), numItermax=10**8).argmax(1))


def _nearby(places: Tensor, size: int) -> list[Tensor]:
    """Halve the rows again and again, along random directions that lean towards their widest."""
    blocks = [torch.arange(len(places))]
    while len(blocks[0]) > 1.3 * size:
        blocks = [half for rows in blocks for half in rows[_spread_order(places[rows])].chunk(2)]
    return blocks


def _spread_order(places: Tensor) -> Tensor:
    centred = places - places.mean(0)
    return (centred @ (centred.T @ (centred @ torch.randn_like(places[0])))).argsort()
