"""The whole loop under the controller, on scripted models and a scripted clock."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import assert_idle
from forerun import Drafter
from forerun.speculation.proposers.lookup import LookupProposer
from forerun.speculation.proposers.plugin import PluginProposer
from forerun.speculation.runners.view import View
from scripted import CLOCK, Scripted, ScriptedBackend, cheap, flat_to_eight, flat_to_three, only

SIZE = 500
both_machines = pytest.mark.parametrize("cost", [flat_to_eight, flat_to_three])


def truth(place):
    return random.Random(place).randrange(SIZE)


def target(text):
    return only(truth(len(text)), SIZE)


def guesser(text):
    """Unsure at some places, and right about as often as it claims."""
    noise = random.Random(-len(text))
    sureness = noise.choice([0.98, 0.95, 0.9, 0.7, 0.5, 0.35])
    chances = [sureness, (1 - sureness) * 0.6, (1 - sureness) * 0.25, (1 - sureness) * 0.15]
    [rank] = noise.choices(range(4), chances)
    logits = np.full(SIZE, -30.0)
    logits[(truth(len(text)) + np.arange(4) - rank) % SIZE] = np.log(chances)
    return logits


def wrong(text):
    return np.roll(guesser(text), 100)


def seconds(model, prompt=(0,) * 60, tokens=128, **options):
    started = CLOCK()
    answer = model.run(prompt, max_tokens=tokens, **options)
    assert answer.token_ids == [truth(len(prompt) + place) for place in range(tokens)]
    assert_idle(model.engine)
    return CLOCK() - started


def machine(cost, draft=None, k=None, **options):
    return Scripted(ScriptedBackend(target, cost=cost), draft, k, **options)


@both_machines
def test_it_beats_every_fixed_length(cost):
    fixed = [seconds(machine(cost, guesser, k), tokens=400) for k in range(9)]
    assert seconds(machine(cost, guesser), tokens=400) < min(fixed)


@both_machines
@pytest.mark.parametrize("batch", [1, 4, 8])
def test_an_always_wrong_model_costs_under_three_percent(cost, batch):
    def run(model):
        started = CLOCK()
        list(model.driver.run([model.request([0] * 60, max_tokens=128) for _ in range(batch)]))
        return CLOCK() - started

    assert run(machine(cost)) / run(machine(cost, wrong)) > 0.97


@both_machines
def test_a_model_as_slow_as_the_target_costs_under_three_percent(cost):
    slow = ScriptedBackend(target, cost=cost)
    assert seconds(machine(cost)) / seconds(machine(cost, slow), tokens=128) > 0.97


@both_machines
def test_a_long_prompt_with_a_short_answer_is_read_through_a_window(cost):
    model, prompt = machine(cost, wrong), [0] * 2000
    assert seconds(machine(cost), prompt, 5) / seconds(model, prompt, 5) > 0.97
    assert 0 < sum(rows for one in model.draft.passes for _, rows in one) < 1000


def test_the_window_holds_the_opening_and_the_end():
    seen = []

    def draft(text):
        seen.append(text)
        return only(0, SIZE)

    prompt = list(range(SIZE)) * 2
    model = machine(flat_to_eight, draft)
    seen.clear()
    model.run(prompt, max_tokens=8)
    opening = next(place for place, token in enumerate(seen[0]) if token != place)
    assert 0 < opening < len(seen[0]) < 500
    assert seen[0][opening:] == [*prompt, truth(1000)][opening - len(seen[0]) :]


def test_a_short_prompt_is_read_whole_once_the_answer_has_paid_for_it():
    def counting(text):
        return only((text[-1] + 1) % SIZE, SIZE)

    def draft(text):
        gaps.append(text[-1] + 1 - len(text))
        return counting(text)

    gaps = []
    drafter = ScriptedBackend(draft, cost=lambda rows: 3 * cheap(rows))
    model = Scripted(ScriptedBackend(counting, cost=flat_to_three), drafter, k=None)
    gaps.clear()
    model.run(list(range(150)), max_tokens=100)
    assert (gaps[0] > 0, gaps[-1]) == (True, 0)


@pytest.mark.parametrize("asked", [20, 1000])
def test_after_a_long_past_the_window_holds_the_last_message(asked):
    def draft(text):
        seen.append(text)
        return only(0, SIZE)

    end, seen = SIZE - 1, []
    message = [1, 2, 3, *[4] * asked, end, 5]
    model = machine(flat_to_eight, draft, ends=[end])
    seen.clear()
    model.run([*[6] * 2000, end, *message], max_tokens=8)
    opening = seen[0].index(1)
    assert (seen[0][opening : opening + 4], seen[0][-4:-1]) == (message[:4], message[-3:])
    assert len(seen[0]) < 500
    assert (opening == 0) == (asked == 1000)


@given(st.integers(1, 400), st.integers(1, 400), st.data())
def test_a_window_shows_what_was_paid_for_and_the_last_token(length, size, data):
    known, message = (data.draw(st.integers(0, length - 1)) for _ in range(2))
    view, tokens = View.window(length, size, known, message), list(range(length))
    seen = view.of(tokens)
    assert seen == sorted(set(seen))
    assert (len(seen), seen[-1]) == (length - view.skipped, length - 1)
    assert len([token for token in seen if token >= known]) <= size
    assert all(view.of(tokens, read) == seen[read:] for read in range(len(seen)))


@both_machines
def test_a_paused_model_is_taken_up_again_when_it_pays(cost):
    def mending(text):
        place = len(request.sequence.tokens)
        places.append(place)
        return only(truth(place) if place > 200 else 0, SIZE)

    model = machine(cost, target)
    model.draft.script, places = mending, []
    request = model.request(max_tokens=600)
    guessed = [chunk.origin == "model" for chunk in model.driver.run([request])]
    assert sum(guessed[400:]) > 80
    assert sum(20 < place < 200 for place in places) * cheap(1) < 0.02 * 180 * cost(1)


class Scribe(Drafter):
    def __init__(self, right, seconds=0.0):
        self.right, self.seconds = right, seconds

    def propose(self, requests):
        CLOCK.now += self.seconds
        return [
            [truth(len(one.tokens) + depth) if self.right(one) else 0 for depth in range(3)]
            for one in requests
        ]


def with_plugin(cost, drafter):
    return machine(cost, proposers=[PluginProposer(drafter, SIZE, CLOCK)])


@both_machines
@pytest.mark.parametrize("price", [0, 0.005, 0.08])
def test_an_always_wrong_plugin_costs_under_three_percent(cost, price):
    model = with_plugin(cost, Scribe(lambda request: False, price))
    assert seconds(machine(cost)) / seconds(model) > 0.97


@both_machines
def test_a_plugin_that_starts_to_pay_is_noticed(cost):
    model = with_plugin(cost, Scribe(lambda request: len(request.tokens) > 200, 0.005))
    assert sum(chunk.origin == "Scribe" for chunk in model.chunks(max_tokens=600)[400:]) > 130


def test_a_plugins_slow_first_call_is_forgiven():
    def right(request):
        drafter.seconds = 0.001
        return True

    drafter = Scribe(right, seconds=5)
    assert with_plugin(flat_to_eight, drafter).run(max_tokens=100).stats.accepted_tokens > 60


@both_machines
def test_a_prediction_with_edits_is_followed(cost):
    answer = [truth(place) for place in range(60, 260)]
    prediction = [*answer[:40], 7, *answer[41:90], *answer[93:150], 7, 8, *answer[150:]]
    model = machine(cost, proposers=[LookupProposer(everywhere=False)])
    prefill = cost(60)
    plain = seconds(machine(cost), tokens=200) - prefill
    limit = cost(1) / (cost(32) / 32)
    assert plain / (seconds(model, tokens=200, prediction=prediction) - prefill) > 0.6 * limit
    assert model.run(max_tokens=200).stats.drafted_tokens == 0


def test_lookup_and_the_model_share_one_tree():
    model = machine(
        flat_to_eight, ScriptedBackend(guesser, cost=cheap), proposers=[LookupProposer()]
    )
    prediction = [truth(place) if place % 25 else 0 for place in range(1, 100)]
    origins = [chunk.origin for chunk in model.chunks(max_tokens=200, prediction=prediction)]
    assert origins[:100].count("lookup") > 75
    assert origins[100:].count("model") > 50


class DearLookup(LookupProposer):
    """Takes a twentieth of a pass for each request, as on a GPU."""

    def extend(self, drafts, controller):
        CLOCK.now += len(drafts) * flat_to_eight(1) / 20
        super().extend(drafts, controller)


@pytest.mark.parametrize("batch", [1, 4])
def test_looking_in_vain_costs_under_two_percent_and_a_find_is_still_used(batch):
    def run(proposers, **options):
        model, started = machine(lambda rows: flat_to_eight(1), proposers=proposers), CLOCK()
        list(model.driver.run([model.request(max_tokens=150, **options) for _ in range(batch)]))
        return CLOCK() - started

    plain = run([])
    assert plain / run([DearLookup(everywhere=False)]) > 0.98
    late = [*[SIZE - 1] * 50, *map(truth, range(51, 151))]
    assert plain / run([DearLookup(everywhere=False)], prediction=late) > 1.3
