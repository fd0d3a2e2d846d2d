"""In a measurement, drafters meet each request as if they had seen no other."""

import pytest

from forerun import SamplingParams
from forerun.bench.comparison import measure
from forerun.bench.load import off_and_on
from forerun.bench.replay import ALTERNATIVES, Recording, replay
from forerun.config import LOOKUP
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.speculation.runners.draft_runner import DraftRunner
from forerun.training import verdict
from loaded import Loaded
from scripted import flat_to_eight

ENTRY = PromptEntry("Hello", "", "")
# No token comes twice, so an answer's own text gives lookup and recycling nothing to go on.
PARAMS = SamplingParams(
    max_tokens=32, ignore_eos=True, repetition_penalty=100, logprobs=ALTERNATIVES
)
REPEATS = 4


def benched(llm):
    return [pair.speculative for pair in measure(llm.runtime, [ENTRY] * REPEATS, PARAMS)]


def under_load(llm):
    return off_and_on(llm.runtime, PARAMS)([ENTRY] * REPEATS, 1)[1].stats


def replayed(llm):
    recordings = [Recording(ENTRY, PARAMS, llm.generate(ENTRY.prompt, PARAMS))] * REPEATS
    specs, length = llm.runtime.drafters.specs, llm.runtime.config.draft_tokens
    return replay(llm.runtime, specs, recordings, lambda rows, _: 100 * flat_to_eight(rows), length)


MEASUREMENTS = pytest.mark.parametrize("measurement", [benched, under_load, replayed])


@MEASUREMENTS
@pytest.mark.parametrize("length", ["auto", 4])
def test_a_prompt_that_comes_again_is_not_guessed_from_memory(tiny, measurement, length):
    runs = measurement(Loaded(tiny, draft_tokens=length))
    assert [(one.completion_tokens, one.drafted_tokens) for one in runs] == [(32, 0)] * REPEATS


@MEASUREMENTS
def test_a_draft_model_reads_every_prompt(tiny, tiny_sibling, monkeypatch, measurement):
    backlogs, track = {}, DraftRunner.track

    def watched(runner, sequence):
        track(runner, sequence)
        backlogs.setdefault(sequence, runner.backlog(sequence) - len(sequence.tokens))

    monkeypatch.setattr(DraftRunner, "track", watched)
    measurement(Loaded(tiny, draft=tiny_sibling, draft_tokens=2))
    assert list(backlogs.values())[-REPEATS:] == [0] * REPEATS


def test_the_verdict_on_a_trained_drafter_gains_nothing_from_a_repeat(tiny):
    runtime = Loaded(tiny, draft_tokens=4).runtime

    def accepted(repeats):
        sides, prompts = ((LOOKUP,), (LOOKUP,)), [[5, 6, 7]] * repeats
        found = verdict.compare(runtime.loader, runtime.config, sides, prompts, lambda: 1)
        return found.after.accepted_tokens, found.after.completion_tokens - 1

    assert accepted(3) == tuple(3 * count for count in accepted(1))
