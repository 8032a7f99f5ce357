"""Colour looks: what a flow between two palettes does, as a map of any picture."""

from sw_lightning.color._look import Look

__all__ = ["Look"]
