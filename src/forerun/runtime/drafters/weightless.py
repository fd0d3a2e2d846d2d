"""The drafters that have nothing to load."""

from forerun.config import DrafterKind
from forerun.runtime.drafters.base import Candidate, DrafterLoader, ProposerSetup
from forerun.speculation.proposers.base import Proposer
from forerun.speculation.proposers.lookup import LookupProposer
from forerun.speculation.proposers.plugin import PluginProposer
from forerun.speculation.proposers.shared_lookup import SharedLookupProposer


class LookupLoader(DrafterLoader):
    is_lookup = True

    @staticmethod
    def accepts(candidate: Candidate) -> bool:
        return candidate.spec.kind is DrafterKind.LOOKUP

    def proposers(self, name: str, setup: ProposerSetup) -> list[Proposer]:
        own = LookupProposer()
        return [own, SharedLookupProposer(own)] if setup.shared_lookup else [own]


class PluginLoader(DrafterLoader):
    @staticmethod
    def accepts(candidate: Candidate) -> bool:
        return candidate.spec.kind is DrafterKind.PLUGIN

    def proposers(self, name: str, setup: ProposerSetup) -> list[Proposer]:
        assert self.spec.plugin is not None
        return [PluginProposer(self.spec.plugin, setup.target.vocabulary, setup.clock)]
