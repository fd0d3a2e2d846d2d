"""The drafters that have nothing to load."""

from forerun.config import DrafterKind
from forerun.runtime.drafters.base import Candidate, DrafterLoader, ProposerSetup
from forerun.speculation.proposers.base import Proposer
from forerun.speculation.proposers.lookup import LookupProposer
from forerun.speculation.proposers.plugin import PluginProposer
from forerun.speculation.proposers.recycling import RecyclingProposer


class LookupLoader(DrafterLoader):
    is_lookup = True

    @staticmethod
    def accepts(candidate: Candidate) -> bool:
        return candidate.spec.kind is DrafterKind.LOOKUP

    def proposers(self, name: str, setup: ProposerSetup) -> list[Proposer]:
        # Beside a whole model, recycling adds nothing.
        if setup.has_whole_model:
            return [LookupProposer()]
        return [LookupProposer(), RecyclingProposer()]


class PluginLoader(DrafterLoader):
    @staticmethod
    def accepts(candidate: Candidate) -> bool:
        return candidate.spec.kind is DrafterKind.PLUGIN

    def proposers(self, name: str, setup: ProposerSetup) -> list[Proposer]:
        assert self.spec.plugin is not None
        return [PluginProposer(self.spec.plugin, setup.target.vocabulary, setup.clock)]
