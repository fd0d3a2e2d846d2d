"""Draft models whose tokenizer is not the target's."""

import os
from collections import Counter

import numpy as np
import pytest

from checkpoints import SMALL, assert_idle, make_checkpoint
from dialects import ACCENTS, CODE, PROSE, UNSEEN, make_speaker
from forerun import LLM, ForerunError, SamplingParams
from forerun.runtime.model import Model
from forerun.speculation.policy.costs import CostCurve
from forerun.speculation.proposers.foreign_model import ForeignModelProposer
from forerun.speculation.runners.draft_runner import DraftRunner
from loaded import Loaded
from scripted import CLOCK, Scripted, ScriptedBackend, cheap

PAIRS = [("bytes", "pieces"), ("pieces", "bytes"), ("bytes", "old pieces")]
QUESTION = [{"role": "user", "content": "Say it?"}]


@pytest.fixture(scope="module")
def models(speakers):
    return {kind: Model.open(folder) for kind, folder in speakers.items()}


def speaking(model, answers):
    """A script that gives one of the answers, with these odds, after the model's own prompt.

    From the middle of a token, it finishes that token. After any other prompt it says nothing.
    """
    codec, end, prompt = (
        model.dialect.codec,
        model.dialect.end_token,
        model.encoder.encode(QUESTION),
    )
    size, opening = model.config["vocab_size"], codec.decode(prompt)

    def script(tokens):
        odds, text = np.zeros(size), codec.decode(tokens)
        for answer, share in answers.items():
            whole = opening + answer.encode()
            if whole.startswith(text):
                odds[[*codec.encode(whole[len(text) :]), end][0]] += share
        odds[end] += not odds.any()
        return np.log(odds + 1e-30)

    return script


def engine_of(target, drafter, said, guessed, k, verify="coupled", context=4096):
    backend = ScriptedBackend(speaking(drafter, guessed), context, cost=cheap)
    runner = DraftRunner(backend, backend.vocabulary, CostCurve(cheap(1)), CLOCK)
    transcoder, width = drafter.transcoder_for(target), target.config["vocab_size"]
    proposer = ForeignModelProposer("model", runner, transcoder, width, verify != "coupled")
    options = {"tokenizer": target.tokenizer, "ends": target.end_tokens(), "proposers": [proposer]}
    return Scripted(speaking(target, said), k=k, verify=verify, **options)


@pytest.mark.parametrize("k", [4, None])
@pytest.mark.parametrize("text", [PROSE, CODE, ACCENTS, UNSEEN, "   three spaces,  two,\n\n one "])
@pytest.mark.parametrize("pair", PAIRS)
def test_a_drafter_that_knows_the_text_gets_it_accepted(models, pair, text, k):
    target, drafter = (models[kind] for kind in pair)
    model = engine_of(target, drafter, {text: 1}, {text: 1}, k)
    answer = model.run(target.encoder.encode(QUESTION), temperature=0, max_tokens=200)
    assert target.dialect.codec.decode(answer.token_ids) == text.encode()
    assert answer.stats.accepted_tokens >= 0.65 * (answer.stats.completion_tokens - 1)
    assert_idle(model.engine)


FORKS = {" the quick fox": 0.5, " the lazy dog": 0.3, " the warm sun": 0.2}


@pytest.mark.parametrize("pair", PAIRS[:2])
def test_it_samples_with_the_targets_noise(models, pair):
    target, drafter = (models[kind] for kind in pair)
    model, prompt = engine_of(target, drafter, FORKS, FORKS, 8), target.encoder.encode(QUESTION)
    answers = [model.run(prompt, temperature=1, seed=seed, max_tokens=20) for seed in range(30)]
    assert len({answer.text for answer in answers}) == 3
    # Without that noise, half of them would need a third pass.
    assert sum(answer.stats.target_passes > 2 for answer in answers) <= 5


@pytest.mark.parametrize("k", [4, None])
def test_rejection_sampling_keeps_the_distribution(models, k):
    target, drafter, count = models["bytes"], models["pieces"], 400
    guessed = dict(zip(FORKS, (0.1, 0.2, 0.7), strict=True))
    model = engine_of(target, drafter, FORKS, guessed, k, "rejection")
    prompt = target.encoder.encode(QUESTION)
    answers = [model.run(prompt, temperature=1, seed=seed, max_tokens=20) for seed in range(count)]
    seen = Counter(answer.text for answer in answers)
    chi_square = sum((seen[text] - count * p) ** 2 / (count * p) for text, p in FORKS.items())
    assert chi_square < 13.8  # two degrees of freedom, one in a thousand
    assert sum(answer.stats.accepted_tokens for answer in answers) > count


@pytest.mark.parametrize("length", [3, "auto"])
@pytest.mark.parametrize("verify", ["coupled", "rejection"])
@pytest.mark.parametrize("pair", PAIRS)
def test_random_models_give_plain_decodings_tokens(speakers, pair, verify, length):
    """They write stray bytes, control tokens and splits that no tokenizer would make."""
    target, drafter = (speakers[kind] for kind in pair)
    prompts = [PROSE, f" {UNSEEN}", [*QUESTION, {"role": "assistant", "content": CODE}, *QUESTION]]
    warm = 1.0 if verify == "coupled" else 0
    params = [
        SamplingParams(max_tokens=50, ignore_eos=True, seed=3, logprobs=1, **options)
        for options in (
            {"temperature": 0},
            {"temperature": warm, "top_p": 0.9},
            {"temperature": 0, "repetition_penalty": 1.3},
        )
    ]
    loaded = Loaded(target, draft=drafter, draft_tokens=length, verify=verify)
    answers = loaded.generate(prompts, params)
    plain = Loaded(target, draft="none").generate(prompts, params)
    assert [one.logprobs for one in answers] == [one.logprobs for one in plain]
    assert sum(one.stats.drafted_tokens for one in answers) > 0
    assert_idle(loaded.engine)


@pytest.mark.parametrize("context", [8, 32, 64])
def test_an_answer_may_outgrow_the_drafters_context(speakers, tmp_path, context):
    drafter = make_speaker(tmp_path, "pieces", max_position_embeddings=context)
    params = SamplingParams(max_tokens=150, ignore_eos=True, temperature=0)
    loaded = Loaded(speakers["bytes"], draft=drafter, draft_tokens=2)
    plain = LLM(speakers["bytes"], draft="none").generate(CODE, params)
    assert loaded.generate(CODE, params).token_ids == plain.token_ids
    assert_idle(loaded.engine)


def test_it_goes_on_guessing_past_its_context(speakers, tmp_path):
    drafter = make_speaker(tmp_path, "pieces", max_position_embeddings=64)
    loaded = Loaded(speakers["bytes"], draft=drafter, draft_tokens=2)
    params = SamplingParams(max_tokens=150, ignore_eos=True, temperature=0)
    assert loaded.generate(CODE, params).stats.drafted_tokens > 100


def test_a_real_model_guesses_for_a_target_that_spells(tmp_path):
    """Each of its tokens is several of the target's."""
    target = Model.open(make_checkpoint(tmp_path))
    drafter = Loaded(tmp_path, draft=SMALL).runtime
    text = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22"
    proposers = drafter.speculator().proposers[-1:]
    model = Scripted(speaking(target, {text: 1}), tokenizer=target.tokenizer, proposers=proposers)
    answer = model.run(target.encoder.encode(QUESTION), temperature=0, max_tokens=len(text))
    assert answer.text == text
    assert answer.stats.accepted_tokens > 0.6 * len(text)


def test_tokens_that_do_not_spell_are_refused(speakers):
    for target, drafter in (("bytes", "words"), ("words", "bytes")):
        with pytest.raises(ForerunError, match=r"WordPiece\) do not spell") as error:
            LLM(speakers[target], draft=speakers[drafter])
        assert os.fspath(speakers["words"]) in str(error.value)
