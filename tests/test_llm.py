import numpy as np
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.runtime.model import Model

SHORT = SamplingParams(max_tokens=6)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny)


def test_every_form_of_one_prompt_gives_one_answer(llm, tiny):
    templated = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    ids, messages = (
        Model.open(tiny).tokenizer.encode(templated),
        [{"role": "user", "content": "Hi"}],
    )
    expected = llm.generate("Hi", SHORT)
    for answer in [
        llm.generate(templated, SHORT, raw=True),
        llm.generate(np.array(ids), SHORT),
        llm.chat(messages, SHORT),
        *llm.generate(["Hi", ids, messages], SHORT),
    ]:
        assert answer.token_ids == expected.token_ids
    chunks = list(llm.stream(messages, SHORT))
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].completion.text == expected.text
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, float("nan"), float("inf"), "hot", True)],
        *[("max_tokens", value) for value in (0, 1.5)],
        *[("top_p", value) for value in (0, 1.1)],
        *[("stop", value) for value in ("", [1], ["a"] * 65, 5, "\ud800")],
        *[("logit_bias", value) for value in ({-1: 1}, {1: 101}, {"a": 1}, [1])],
        ("top_k", -2),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("frequency_penalty", 3),
        ("presence_penalty", -3),
        ("seed", 2**64),
        ("logprobs", 21),
        ("ignore_eos", "no"),
    ],
)
def test_a_parameter_out_of_range_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "q3"},
        {"verify": "trust"},
        {"threads": 0},
        {"context": 1},
        {"context": 257},
        {"memory": "lots"},
        {"draft_tokens": -1},
        {"draft_tokens": 65},
        {"draft": 5},
    ],
)
def test_a_setting_out_of_range_is_named(tiny, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LLM(tiny, **options)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda llm: llm.generate("", raw=True), "empty"),
        (lambda llm: llm.generate([1] * 256), "256 tokens.*context of 256"),
        (lambda llm: llm.generate("a" * 10**7), "characters.*context of 256"),
        (lambda llm: llm.generate([1, 258]), "token id"),
        (lambda llm: llm.generate([1, "a"]), "token id"),
        (lambda llm: llm.generate(None), "a prompt must be"),
        (lambda llm: llm.generate("\udcff"), "not valid Unicode"),
        (lambda llm: llm.generate("a", {"max_tokens": 1}), "SamplingParams"),
        (lambda llm: llm.generate(["a", "b"], [SHORT]), "2 prompts but 1"),
        (lambda llm: llm.stream("a", SamplingParams(logit_bias={258: 1})), "logit_bias"),
        (lambda llm: llm.chat("Hi"), "messages"),
        (lambda llm: llm.chat([{"role": "user"}]), "message 1"),
        (lambda llm: llm.chat([{"role": "user", "content": None}]), "content of message 1"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_one_runs(llm, call, reason):
    with pytest.raises(ForerunError, match=reason):
        call(llm)
    assert len(llm.generate("Hi", SHORT).token_ids) == 6
