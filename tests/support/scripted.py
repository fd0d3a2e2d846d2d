"""The real engine over models whose logits are a Python function of the text so far."""

import random

import numpy as np
from tokenizers import Tokenizer as Core
from tokenizers import decoders, models

from forerun import SamplingParams
from forerun.backends.host_result import HostResult
from forerun.backends.segments import paged
from forerun.engine.blocking_driver import BlockingDriver
from forerun.engine.engine import Engine
from forerun.engine.request import DEFAULT_OPTIONS, Request
from forerun.kv.manager import KvManager
from forerun.kv.pages import PagePool
from forerun.speculation.policy.controller import Controller
from forerun.speculation.policy.costs import CostCurve
from forerun.speculation.proposers.draft_model import DraftModelProposer
from forerun.speculation.runners.draft_runner import DraftRunner
from forerun.speculation.speculator import Speculator
from forerun.speculation.verifiers import VERIFIERS
from forerun.text.tokenizer import Tokenizer

SLOTS = 4


class Clock:
    """Only scripted work moves it."""

    now = 0.0

    def __call__(self):
        return self.now


CLOCK = Clock()


def flat_to_eight(rows):
    return max(0.08, 0.009 * rows)


def flat_to_three(rows):
    return max(0.07, 0.022 * rows)


def cheap(rows):
    return max(0.004, 0.0005 * rows)


class Table:
    """Stands in for a cost curve, and learns nothing."""

    def __init__(self, cost):
        self.seconds = lambda rows, kv_tokens=0: cost(rows)

    def table(self, min_rows, count, kv_tokens):
        return np.array([self.seconds(rows) for rows in range(min_rows, min_rows + count)])

    def observe(self, rows, kv_tokens, seconds):
        pass


class ScriptedBackend:
    """Its KV holds tokens and the script reads the text back from there, so a stale slot shows."""

    description, kv_share, exact, padded_sizes = "a script", 0, True, ()

    def __init__(
        self, script, context=4096, pages=4096, cost=flat_to_eight, chunk_tokens=64, max_idle=None
    ):
        self.chunk_tokens = chunk_tokens
        self.cost = cost
        self.script = script
        self.vocabulary = len(script([0]))
        self.context = context
        self.slots = {}
        self.kv = KvManager(PagePool(pages, SLOTS, self._wipe, max_idle), self._move)
        self.passes = []

    def forward(self, segments):
        segments = paged(self.kv, segments)
        self.passes.append([(s.start, len(s.tree.tokens) - s.cached) for s in segments])
        CLOCK.now += self.cost(sum(rows for _, rows in self.passes[-1]))
        rows = []
        for (tokens, parents), pages, start, outputs, cached in segments:
            assert start + len(tokens) <= self.context
            for node in range(cached, len(tokens)):
                assert 0 <= tokens[node] < self.vocabulary
                self.slots[_address(pages, start + node)] = tokens[node]
            for node in range(len(tokens) - outputs, len(tokens)):
                branch = []
                while node >= 0:
                    branch.insert(0, start + node)
                    node = parents[node]
                text = [self.slots[_address(pages, slot)] for slot in [*range(start), *branch]]
                rows.append(self.script(text))
        return HostResult(np.array(rows, np.float32).reshape(-1, self.vocabulary))

    def _move(self, pairs):
        for source, target in pairs:
            self.slots[divmod(target, SLOTS)] = self.slots[divmod(source, SLOTS)]

    def _wipe(self, page):
        for offset in range(SLOTS):
            self.slots.pop((page, offset), None)


def _address(pages, slot):
    return pages[slot // SLOTS], slot % SLOTS


def tokenizer_of(words):
    tokenizer = Tokenizer.__new__(Tokenizer)
    tokenizer.core = Core(models.WordLevel({word: id for id, word in enumerate(words)}))
    tokenizer.core.decoder = decoders.Fuse()
    return tokenizer


def chances(*values):
    logits = [np.log(value) if value else -np.inf for value in values]
    return lambda text: logits


def only(token, size):
    return [0 if other == token else -np.inf for other in range(size)]


def reciting(tokens, size):
    """Says `tokens` after a prompt of one token, and then the last of them for ever."""
    return lambda text: only(tokens[min(len(text), len(tokens)) - 1], size)


class Scripted:
    """`k=None` turns the controller on. `proposers` come before the draft model's."""

    def __init__(
        self,
        target,
        draft=None,
        k=4,
        verify="coupled",
        tokenizer=None,
        ends=(),
        proposers=(),
        **options,
    ):
        self.target = target if isinstance(target, ScriptedBackend) else ScriptedBackend(target)
        self.draft = ScriptedBackend(draft, cost=cheap) if callable(draft) else draft
        self.proposers = list(proposers)
        if draft:
            costs = CostCurve(self.draft.cost(1))
            model = DraftRunner(self.draft, self.target.vocabulary, costs, CLOCK)
            self.proposers.append(DraftModelProposer("model", model, draws=verify != "coupled"))
        speculator = Speculator(
            self.proposers, Controller(CostCurve(self.target.cost(1))), k, CLOCK
        )
        self.engine = Engine(self.target, speculator, VERIFIERS[verify], **options)
        self.driver = BlockingDriver(self.engine)
        self._tokenizer = tokenizer or tokenizer_of(map(str, range(self.target.vocabulary)))
        self._ends = frozenset(ends)

    def request(self, prompt=(0,), prediction=(), options=DEFAULT_OPTIONS, leader=None, **params):
        return Request(
            prompt,
            SamplingParams(**params),
            tokenizer=self._tokenizer,
            end_tokens=self._ends,
            context=self.target.context,
            continues_prompt=False,
            prediction=prediction,
            options=options,
            leader=leader,
        )

    def chunks(self, prompt=(0,), **params):
        return list(self.driver.run([self.request(prompt, **params)]))

    def run(self, prompt=(0,), **params):
        return self.chunks(prompt, **params)[-1].completion


def hashed(text):
    """Every earlier token matters."""
    return only(random.Random(str(text)).randrange(7), 7)


def mostly_right(text):
    return hashed(text) if len(text) % 3 else only(0, 7)


def plain(prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(hashed(text).index(0))
    return text[len(prompt) :]
