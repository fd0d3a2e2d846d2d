"""The table of the kinds of drafter."""

from forerun.runtime.drafters.base import DrafterLoader
from forerun.runtime.drafters.block_drafter import BlockDrafterLoader
from forerun.runtime.drafters.eagle3_head import HeadLoader
from forerun.runtime.drafters.own_drafter import OwnDrafter
from forerun.runtime.drafters.weightless import LookupLoader, PluginLoader
from forerun.runtime.drafters.whole_model import DraftModelLoader, SelfLoader

# The first that accepts a candidate loads it. Any checkpoint that no other knows is a draft model.
KINDS: list[type[DrafterLoader]] = [
    LookupLoader,
    PluginLoader,
    SelfLoader,
    OwnDrafter,
    BlockDrafterLoader,
    HeadLoader,
    DraftModelLoader,
]
