"""The whole fit of a translator or a generator, as plain functions that need no Lightning."""

from sw_lightning.fitting._fit import Begun, begin, finish, resumed, set_aside
from sw_lightning.fitting._learner import CloudPair, Learner
from sw_lightning.fitting._methods import Adam, Method
from sw_lightning.fitting._penalties import Displacement, SemiDual
from sw_lightning.fitting._presets import GENERATOR_PRESETS, TRANSLATOR_PRESETS, find_method
from sw_lightning.fitting._stopping import Stopping
from sw_lightning.fitting._teaching import FLOW_MATCHING, Teaching

__all__ = ["Begun", "Learner", "begin", "finish"]
