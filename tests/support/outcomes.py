"""Random requests, and the part of an answer that speculation must not change."""

from hypothesis import strategies as st

from forerun import SamplingParams


def outcome(completion):
    stats = completion.stats
    return (
        (completion.text, completion.token_ids, completion.finish_reason, completion.logprobs),
        (stats.prompt_tokens, stats.completion_tokens),
    )


any_params = st.builds(
    SamplingParams,
    max_tokens=st.integers(1, 50),
    temperature=st.sampled_from([0, 0.3, 1, 2]),
    top_k=st.sampled_from([None, 1, 5]),
    top_p=st.sampled_from([None, 0.5, 0.95]),
    min_p=st.sampled_from([None, 0.1]),
    repetition_penalty=st.sampled_from([None, 1.3]),
    frequency_penalty=st.sampled_from([None, 0.7]),
    presence_penalty=st.sampled_from([None, -0.5]),
    logit_bias=st.dictionaries(st.sampled_from([5, 70, 257]), st.floats(-3, 3)),
    seed=st.integers(0, 999),
    stop=st.lists(st.sampled_from(["a", "Q", "zz"]), max_size=2),
    logprobs=st.sampled_from([None, 0, 3]),
)
