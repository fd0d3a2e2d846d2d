"""The controller's parts on scripted costs, with no model and no clock."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.speculation.policy.calibration import Calibrator, Reliability, log_odds
from forerun.speculation.policy.controller import Controller, GainEstimator, ProbeSchedule
from forerun.speculation.policy.costs import CostCurve, Sparsity
from forerun.speculation.policy.overhead import OverheadBudget
from scripted import Table


def begun(cost, requests=1):
    controller = Controller(Table(cost))
    controller.begin(requests, requests, 0, 64)
    return controller


def chain(chance, length=31):
    return [chance**depth for depth in range(1, length + 1)]


def knee(rows):
    return max(1, rows / 8)


def test_free_rows_are_filled_and_dear_ones_only_by_likely_guesses():
    assert begun(knee).plan(chain(0.5)).guesses == 7
    # Past the knee a row costs as much now as in the next round, where it is likelier to be right.
    assert begun(knee).plan(chain(0.99)).guesses == 7
    assert begun(lambda rows: 1 + (rows - 1) / 4).plan([0.3, 0.27, 0.2]).guesses == 2
    assert begun(lambda rows: rows).plan(chain(0.99)).guesses == 0


def test_guesses_fade_as_a_batch_turns_compute_bound():
    def guesses_each(requests):
        values = sorted(chain(0.7, 4) * requests, reverse=True)
        return begun(knee, requests).plan(values).guesses / requests

    assert [guesses_each(requests) for requests in (1, 2, 4, 8, 16)] == [4, 3, 1, 0, 0]


@given(
    st.lists(st.floats(0, 1), max_size=12), st.lists(st.floats(0, 0.6), min_size=80, max_size=80)
)
def test_the_plan_is_the_best_even_when_costs_jump(values, steps):
    values.sort(reverse=True)
    costs = list(itertools.accumulate(steps, initial=1))
    plan = begun(lambda rows: costs[rows - 1]).plan(values)
    speeds = [(1 + sum(values[:count])) / costs[count] for count in range(len(values) + 1)]
    assert speeds[plan.guesses] == pytest.approx(max(speeds))


@pytest.mark.parametrize("chance", [0.3, 0.6, 0.8, 0.95])
def test_the_price_of_time_settles_on_the_fastest_length(chance):
    def cost(rows):
        return 1 + 0.1 * (rows - 1)

    controller = begun(cost)
    for _ in range(100):
        controller.begin(1, 1, 0, 31)
        guesses = controller.plan(chain(chance)).guesses
        controller.end(chain(chance, guesses), draft_seconds=0)
    speeds = [(1 + sum(chain(chance, length))) / cost(length + 1) for length in range(32)]
    assert (guesses, controller.speedup) == (np.argmax(speeds), pytest.approx(max(speeds), 0.01))


def test_drafting_below_an_unlikely_node_is_worth_nothing():
    likely, doubtful, hopeless = GainEstimator().gains([0.9, 0.4, 0.1], threshold=0.2)
    assert likely > doubtful > hopeless == 0


@pytest.mark.parametrize(("step", "resume"), [(0.05, 0), (0.05, 0.8), (1, 0), (3, 20)])
def test_probes_get_their_share_of_the_time_and_cost_under_two_percent(step, resume):
    schedule, rounds, probes, running = ProbeSchedule(), 100_000, [], False
    for _ in range(rounds):
        was_running, running = running, schedule.allows(1, step, 0 if running else resume)
        probes += [resume] * (running and not was_running)
        if running:
            probes[-1] += step
    # Each round saves its share. A probe wastes at most one round's, and the last savings may not
    # yet pay for another.
    least = ProbeSchedule.TIME_SHARE * (rounds - len(probes)) - max(probes)
    assert 0 < least <= sum(probes) < 0.02 * rounds


@pytest.mark.parametrize("knee_rows", [3, 9, 25])
def test_the_cost_curve_is_learnt_through_noise_and_follows_a_slowdown(knee_rows):
    curve, noise = CostCurve(0.1), random.Random(0)
    for speed in (0.07, 0.12):

        def true(rows, speed=speed):
            return speed * max(1, rows / knee_rows)

        for rows in [64, *(noise.choice([1, 2, 3, 4, 6, 8, 12]) for _ in range(300))]:
            hiccup = 10 if noise.random() < 0.01 else 1
            curve.observe(rows, 0, true(rows) * noise.lognormvariate(0, 0.05) * hiccup)
        for rows in (1, 2, 4, 8, 12):
            assert curve.seconds(rows) == pytest.approx(true(rows), rel=0.15)


@pytest.mark.parametrize("novelty", [0.4, 1.0])
def test_what_more_experts_cost_is_learnt_and_carries_to_sizes_never_seen(novelty):
    """8 of 128 experts, which are most of what a row reads."""

    def true(rows):
        touched = 128 * (1 - (1 - 8 / 128) ** rows)
        return 0.05 * (0.4 + 0.6 * (8 + novelty * (touched - 8)) / 8)

    curve, noise = CostCurve(0.05, sparsity=Sparsity(8 / 128, 0.6 * 120 / 8)), random.Random(0)
    for rows in [256, *(noise.choice([1, 2, 3]) for _ in range(200))]:
        curve.observe(rows, 0, max(true(rows), 0.004 * rows) * noise.lognormvariate(0, 0.05))
    for rows in (1, 2, 8, 16):
        assert curve.seconds(rows) == pytest.approx(true(rows), rel=0.12)


def test_a_long_spell_of_plain_passes_leaves_the_cost_of_rows_alone():
    curve, noise = CostCurve(0.07), random.Random(0)
    curve.observe(64, 0, 0.64)
    for _ in range(30_000):
        curve.observe(1, 0, 0.07 * noise.lognormvariate(0, 0.1))
    assert curve.seconds(64) / curve.seconds(1) == pytest.approx(0.64 / 0.07, rel=0.3)


def test_a_row_never_looks_free():
    curve, noise = CostCurve(0.07), random.Random(0)
    for rows in (noise.randint(1, 12) for _ in range(500)):
        curve.observe(rows, 0, 0.07 * noise.lognormvariate(0, 0.1))
    seconds = curve.table(1, 12, 0)
    assert min(np.diff(seconds)) > 0.01 * seconds[0]


def test_cached_tokens_add_to_a_pass():
    curve = CostCurve(0.1, kv_share=1e-4)
    assert curve.seconds(1, 5000) - curve.seconds(1, 0) == pytest.approx(0.05)


def test_an_overconfident_drafter_is_calibrated():
    calibrator, noise = Calibrator((0, 1), (1, 0.5)), random.Random(0)
    truth = {0.5: 0.27, 0.9: 0.52, 0.99: 0.785}
    estimates = []
    for stated in noise.choices(list(truth), k=3000):
        calibrator.learn((1, log_odds(stated)), noise.random() < truth[stated])
        estimates.append([calibrator.chance((1, log_odds(one))) for one in truth])
    assert np.abs(np.array(estimates[100:]) - list(truth.values())).mean() < 0.04


def test_trust_goes_in_a_few_misses_survives_bad_luck_and_returns_in_a_few_hits():
    def after(outcomes):
        reliability = Reliability()
        for hit in outcomes:
            reliability.learn(0.8, hit)
        return reliability.level

    assert after([False] * 4) < 0.1
    assert after([True] * 5 + [False] * 3) > 0.9
    assert after([False] * 50 + [True] * 3) > 0.9


def test_savings_do_not_outlast_their_request():
    def rounds_at_a_loss(budget):
        return next(n for n in range(999) if not budget.begin_round() or budget.record(-0.05))

    going_on, ended = OverheadBudget(), OverheadBudget()
    going_on.record(10)
    ended.record(10)
    ended.end_request()
    assert rounds_at_a_loss(ended) == rounds_at_a_loss(OverheadBudget())
    assert rounds_at_a_loss(going_on) > 10 * rounds_at_a_loss(OverheadBudget())


@pytest.mark.parametrize("stall", [3, 10, 100])
def test_a_stalled_first_measurement_does_not_make_rows_look_dear(stall):
    costs = CostCurve(0.07 * stall)
    for _ in range(300):
        costs.observe(1, 0, 0.07)
    assert costs.seconds(1) == pytest.approx(0.07, rel=0.05)
    assert costs.seconds(4) < 1.35 * costs.seconds(1)


@pytest.mark.parametrize("stall", [3, 10, 100])
def test_a_stalled_start_is_mended_by_a_pass_with_guesses(stall):
    costs = CostCurve(0.07 * stall)
    costs.observe(48, 0, 0.24 * stall)
    costs.observe(8, 0, 0.075)
    assert costs.seconds(1) == pytest.approx(0.07, rel=0.1)
    assert costs.seconds(48) == pytest.approx(0.24, rel=0.1)
