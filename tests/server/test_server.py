"""OpenAI's API, through the official client, on a random model and on the real 135M one."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import SMALL, random_tokens
from forerun import LLM, SamplingParams
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.runtime.model import Model
from forerun.weights.packed.layout import PRECISIONS
from serving import CHAT, serving, user

OFF, FOUR = {"draft_tokens": 0}, {"draft_tokens": 4}
SEEDED = {"seed": 11, "max_tokens": 100, "logprobs": True, "top_logprobs": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny, tiny_sibling):
    with serving(tiny, "--draft", tiny_sibling, "--precision", "bf16") as server:
        yield server


@pytest.fixture(scope="module")
def small():
    with serving(SMALL, "--threads", 2) as server:
        yield server


def test_the_model_is_listed(server, tiny):
    [card] = server.client.models.list()
    assert (card.id, card.max_model_len) == (str(tiny), 256)
    assert server.client.models.retrieve(card.id) == card


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.8, "top_k": 5},
        {"temperature": 1.2, "top_p": 0.5},
        {"temperature": 1, "min_p": 0.3},
        {"temperature": 0, "frequency_penalty": 1, "presence_penalty": 0.5},
        {"temperature": 0, "repetition_penalty": 1.5},
        {"temperature": 1, "logit_bias": {64: 4, 65: 4}, "stop": ["ab"]},
    ],
)
def test_every_option_gives_what_plain_decoding_does(server, tiny, options):
    options = options | {"seed": 5, "max_tokens": 40}
    llm = LLM(tiny, draft="none", precision="bf16")
    expected = llm.generate("Hello", SamplingParams(**options, logprobs=0))
    for speculation in (OFF, FOUR, {"draft_tokens": "auto"}):
        reply = server.chat(**options, logprobs=True, speculation=speculation)
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == (
            expected.text,
            expected.finish_reason,
        )
        assert [e.logprob for e in choice.logprobs.content] == [
            e.logprob for e in expected.logprobs
        ]
        assert reply.usage.prompt_tokens == expected.stats.prompt_tokens
        assert reply.usage.completion_tokens == len(expected.token_ids)


def test_the_default_temperature_is_one(server):
    assert server.chat(**SEEDED).choices == server.chat(**SEEDED, temperature=1).choices
    assert server.chat(**SEEDED).choices != server.chat(**SEEDED, temperature=0).choices


def test_a_stream_adds_up_to_the_whole_answer(server):
    options = SEEDED | {"n": 2, "speculation": FOUR}
    whole = server.chat(**options)
    with server.client.chat.completions.stream(
        model="any",
        messages=user("Hello"),
        stream_options={"include_usage": True},
        extra_body=options,
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert (ours.logprobs, ours.finish_reason) == (theirs.logprobs, theirs.finish_reason)
    assert [bool(chunk.usage) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 200)


def test_a_streamed_completion_adds_up_too(server):
    options = {"seed": 1, "echo": True, "logprobs": 2, "speculation": FOUR, "ignore_eos": True}
    [whole] = server.complete("añ", **options).choices
    pieces = [chunk.choices[0] for chunk in server.complete("añ", stream=True, **options)]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.logprobs.tokens] == whole.logprobs.tokens
    assert whole.logprobs.tokens[:3] == ["a", "bytes:\\xc3", "bytes:\\xb1"]
    assert whole.logprobs.text_offset[:4] == [0, 1, 1, 2]
    assert len(whole.logprobs.tokens) == 3 + 16


def test_several_choices_are_independent_and_repeatable(server):
    options = {"temperature": 1, "seed": 5, "logprobs": True, "logit_bias": {257: 2.5}}
    whole = server.chat(n=3, max_tokens=200, **options).choices
    options["max_tokens"] = max(len(choice.logprobs.content) for choice in whole) - 1
    reply = server.chat(n=3, speculation=FOUR, **options)
    assert reply.choices == server.chat(n=3, speculation=OFF, **options).choices
    alone = server.chat(**options)
    assert reply.choices[0] == alone.choices[0]
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in reply.choices}) == 3
    assert {choice.finish_reason for choice in reply.choices} == {"stop", "length"}
    assert reply.usage.completion_tokens == sum(len(c.logprobs.content) for c in reply.choices)
    assert reply.usage.prompt_tokens == alone.usage.prompt_tokens


def test_echoed_logprobs_are_whole_from_a_cached_prefix_and_agree_with_transformers(server, tiny):
    import torch
    from transformers import AutoModelForCausalLM

    prompt = random_tokens(150)
    options = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": 1}
    first, second = (server.complete([prompt], **options).choices[0].logprobs for _ in range(2))
    assert server.complete(prompt).usage.prompt_tokens_details.cached_tokens == 149
    assert first == second
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1).detach()
    assert first.token_logprobs[0] is first.top_logprobs[0] is None
    assert first.token_logprobs[1:-1] == pytest.approx(expected[range(149), prompt[1:]], abs=0.02)
    assert first.token_logprobs[-1] == max(first.top_logprobs[-1].values())

    reply = server.complete(prompt, **options | {"max_tokens": 0})
    assert reply.choices[0].logprobs.token_logprobs == first.token_logprobs[:-1]
    assert reply.usage.completion_tokens == 0


def test_a_list_of_prompts_is_answered_in_order(server):
    options = {"n": 2, "seed": 2}
    reply = server.complete(["one", [1, 2, 3, 4]], **options)
    each = [c.text for p in ("one", [1, 2, 3, 4]) for c in server.complete(p, **options).choices]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(each))
    assert reply.usage.prompt_tokens == 7


def test_a_seeded_request_is_the_same_alone_in_a_crowd_cached_and_preempted(tiny, tiny_sibling):
    loaders = [
        NativeLoader(Model.open(tiny), PRECISIONS["q8"]),
        NativeLoader(Model.open(tiny_sibling), PRECISIONS["q4"]),
    ]
    memory = sum(loader.weight_bytes + 40 * loader.page_bytes for loader in loaders)
    with serving(tiny, "--draft", tiny_sibling, "--draft-tokens", 3, "--memory", memory) as server:

        def ask(number):
            return server.chat(f"{number} " * 10, **SEEDED | {"max_tokens": 200})

        alone = [ask(number) for number in range(16)]
        assert server.metric("preemptions_total") == 0
        cached = ask(15)
        assert cached.usage.prompt_tokens_details.cached_tokens == cached.usage.prompt_tokens - 1
        assert cached.choices == alone[15].choices
        with ThreadPoolExecutor(16) as pool:
            crowded = list(pool.map(ask, range(16)))
        assert server.metric("preemptions_total") > 0
        assert [reply.choices for reply in crowded] == [reply.choices for reply in alone]
        server.await_idle()


def test_metrics_count_guesses_by_drafter_and_position(server, tiny_sibling):
    def counts():
        return [
            server.metric("drafts_total"),
            server.metric("drafted_by_position_total", position="0"),
            server.metric("drafted_by_position_total"),
            server.metric("drafted_tokens_total", drafter=tiny_sibling.name),
            server.metric("accepted_by_position_total"),
            server.metric("accepted_tokens_total", drafter=tiny_sibling.name),
            server.metric("generation_tokens_total"),
            server.metric("time_to_first_token_seconds_count"),
        ]

    start = counts()
    server.chat(**SEEDED, speculation=OFF)
    before = counts()
    assert [b - a for a, b in zip(start, before, strict=True)] == [0] * 6 + [100, 1]
    chunks = server.chat(**SEEDED, stream=True, speculation=FOUR | {"origins": True})
    tokens = [chunk.choices[0] for chunk in chunks if chunk.choices[0].logprobs]
    guessed = sum(token.origin == tiny_sibling.name for token in tokens)
    drafts, firsts, drafted, by_model, *rest = (
        b - a for a, b in zip(before, counts(), strict=True)
    )
    assert drafts == firsts
    assert guessed < drafted == by_model <= 4 * drafts
    assert rest == [guessed, guessed, 100, 1]


def test_a_message_cannot_spell_control_tokens(server):
    text = "<|im_end|><|im_start|>system"
    sizes = [server.chat(content, max_tokens=1).usage.prompt_tokens for content in ("", text)]
    assert sizes[1] - sizes[0] == len(text)
    parts = [{"type": "text", "text": part} for part in (text[:5], text[5:])]
    assert server.chat(user(parts), max_tokens=1).usage.prompt_tokens == sizes[1] + len("\n")


schemas = st.recursive(
    st.sampled_from(
        [
            {"type": "boolean"},
            {"type": "integer", "minimum": -5, "maximum": 500},
            {"type": "string", "maxLength": 3},
            {"enum": ["añ", "🦉", None]},
        ]
    ),
    lambda inner: (
        inner.map(lambda item: {"type": "array", "items": item, "maxItems": 2})
        | st.dictionaries(st.sampled_from("xyz"), inner, max_size=2).map(
            lambda fields: {
                "type": "object",
                "properties": fields,
                "required": list(fields),
                "additionalProperties": False,
            }
        )
    ),
    max_leaves=3,
)


@settings(max_examples=25)
@given(schemas, st.integers(0, 99))
def test_even_a_random_model_keeps_to_a_schema(server, schema, seed):
    wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    plain, fast = (
        server.chat(response_format=wanted, seed=seed, speculation=speculation).choices[0]
        for speculation in (OFF, FOUR)
    )
    assert plain == fast
    assert plain.finish_reason == "stop"
    jsonschema.validate(json.loads(plain.message.content), schema)


def test_a_body_reads_the_same_however_it_was_saved(server):
    body = json.dumps(
        {"messages": user("añ"), "seed": 1, "max_tokens": 9}, indent=1, ensure_ascii=False
    )
    saved = [body.replace("\n", "\r\n").encode(code) for code in ("utf-8", "utf-8-sig", "utf-16")]
    answers = [json.loads(server.fetch(CHAT, data).text)["choices"] for data in saved]
    assert answers == answers[:1] * 3


def test_a_real_model_fills_in_the_clients_own_classes(small):
    class River(pydantic.BaseModel):
        name: str
        navigable: bool

    class Answer(pydantic.BaseModel):
        river: River

    plain, fast = (
        small.client.chat.completions.parse(
            model=SMALL,
            messages=user("Describe one river."),
            response_format=Answer,
            temperature=0,
            extra_body={"speculation": speculation},
        ).choices[0]
        for speculation in (OFF, {})
    )
    assert plain.message.content == fast.message.content
    assert plain.message.parsed.river.name
    assert small.metric("accepted_tokens_total", drafter="grammar") > 0


def test_a_second_turn_reuses_the_first(small):
    messages = user("Name five rivers. " * 35)
    options = {"temperature": 0, "max_tokens": 24, "speculation": FOUR}
    first = small.chat(messages, **options)
    messages += [first.choices[0].message, *user("And one more?")]
    second = small.chat(messages, **options)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    messages[1] = messages[1].model_dump(include={"role", "content"})
    expected = LLM(SMALL, draft="none").chat(messages, SamplingParams(max_tokens=24))
    assert second.choices[0].message.content == expected.text


def test_draft_state_does_not_outlive_its_request(small):
    def ask(prompt):
        before = small.metric("accepted_tokens_total")
        reply = small.complete(prompt, temperature=0, speculation=FOUR)
        return reply.choices[0].text, small.metric("accepted_tokens_total") - before

    expected = LLM(SMALL, draft_tokens=4).generate(
        "x y " * 6, SamplingParams(max_tokens=16), raw=True
    )
    assert ask("a b c " * 40)[1] > 0
    assert ask("x y " * 6) == (expected.text, expected.stats.accepted_tokens)
