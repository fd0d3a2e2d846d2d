"""The log of answers, the judging of a run, and the clock of a paused process."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.learning import answer_log, background_run
from forerun.learning.answer_log import Answer, AnswerLog
from forerun.learning.learning_loop import judged
from forerun.learning.learnt_folder import LearntState
from forerun.learning.run_plan import RunReport

TOKENS = st.lists(st.integers(0, 300_000), min_size=1, max_size=6)
ALL = 1 << 30


@settings(max_examples=25)
@given(st.lists(st.builds(Answer, TOKENS, TOKENS), max_size=40))
def test_the_log_keeps_the_newest_answers_within_its_bound(tmp_path, monkeypatch, answers):
    monkeypatch.setattr(answer_log, "MAX_TOKENS", 60)
    monkeypatch.setattr(answer_log, "_HOLD_OUT_EVERY", 2)
    (tmp_path / "log").unlink(missing_ok=True)
    log = AnswerLog(tmp_path / "log")
    log.add(answers)
    training, held_out = log.newest(ALL), log.newest(ALL, held_out=True)
    kept = [answer for _, answer in sorted((training | held_out).items())]
    distinct = [one for index, one in enumerate(answers) if one not in answers[:index]]
    size = sum(len(one.prompt) + len(one.tokens) for one in kept)
    assert kept == distinct[len(distinct) - len(kept) :]
    assert size <= 60
    assert kept == distinct or size > 60 - 12
    assert not any(a.prompt == b.prompt for a in training.values() for b in held_out.values())
    assert log.new_tokens() == sum(len(answer.tokens) for answer in training.values())
    log.mark_learnt(training)
    assert (log.new_tokens(), log.sample_learnt(ALL)) == (0, training)


def test_a_damaged_log_is_begun_anew(tmp_path):
    (tmp_path / "log").write_bytes(b"torn" * 999)
    log = AnswerLog(tmp_path / "log")
    with pytest.raises(OSError, match="not a database"):
        log.new_tokens()
    assert log.new_tokens() == 0


def test_a_long_prompt_keeps_its_opening_and_its_end():
    answer = Answer.shortened(range(3000), 1000)
    assert answer == ([*range(32), *range(520, 1000)], list(range(1000, 1768)))
    assert Answer.shortened(range(505), 500).prompt == list(range(500))


@pytest.mark.parametrize(
    ("new", "serving", "general", "drafter", "student"),
    [
        (1.24, 1.2, 0.7, 3, 3),
        (1.22, 1.2, 0.7, 1, 3),  # too small a lead, but no loss
        (1.1, 1.2, 0.7, 1, 2),
        (1.5, 1.2, 0.685, 1, 2),
        (1.0, 0.9, 0.7, 0, 3),  # on today's traffic, the original is the best again
        (0.95, 0.9, 0.7, 0, 2),
    ],
)
def test_only_a_clear_winner_serves(new, serving, general, drafter, student):
    before = LearntState("weights", "small", runs=2, swaps=1, drafter=1, student=2)
    after, _ = judged(before, RunReport([], 0, new, serving, general, 0.7))
    assert (after.runs, after.drafter, after.student) == (3, drafter, student)
    assert after.speedup == {3: new, 1: serving, 0: 1}[drafter]


def test_the_clock_leaves_out_a_pause(monkeypatch):
    times = iter([0, 1, 601, 602])
    monkeypatch.setattr(background_run, "time", SimpleNamespace(perf_counter=lambda: next(times)))
    clock = background_run.RestClock()
    assert [clock(), clock(), clock()] == pytest.approx([1, 1, 2], abs=0.05)
