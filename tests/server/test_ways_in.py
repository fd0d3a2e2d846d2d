"""What every way in has in common: the tokens, the server's defaults, and its log."""

import io
import json
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from checkpoints import SMALL
from forerun import LLM, SamplingParams
from forerun.cli.app import run
from forerun.server.apis.api_errors import ApiError
from forerun.server.apis.endpoints import ENDPOINTS
from forerun.server.apis.wire_format import ServedModel
from loaded import Loaded
from serving import COMPLETIONS, PARROT, serving, user
from tools import tool

SYSTEM, QUESTIONS, TOOL = "Be brief.", ["Add 1 and 2.", "And what is a sum?"], tool("add", "a", "b")
FUNCTION = TOOL["function"]
THINKER = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture(scope="module")
def real():
    with serving(SMALL, "--temperature=0", "--max-tokens=40", "--draft=lookup") as server:
        yield server


def by_chat(server, calls):
    turns, tools = [{"role": "system", "content": SYSTEM}], {"tools": [TOOL]} if calls else {}
    for question in QUESTIONS:
        forced = calls and len(turns) == 1
        choice = (
            {"tool_choice": {"type": "function", "function": {"name": "add"}}} if forced else {}
        )
        reply = server.chat(turns := [*turns, *user(question)], **tools, **choice)
        said = reply.choices[0].message
        turns.append(said.to_dict())
        for call in said.tool_calls or ():
            turns.append({"role": "tool", "tool_call_id": call.id, "content": "3"})
        made = [json.loads(call.function.arguments) for call in said.tool_calls or ()]
        yield said.content or "", made, reply.usage.prompt_tokens, reply.usage.completion_tokens


def by_responses(server, calls):
    fields, results = {"tools": [{"type": "function", **FUNCTION}] * calls}, []
    for question in QUESTIONS:
        forced = calls and question == QUESTIONS[0]
        choice = {"type": "function", "name": "add"} if forced else "auto"
        reply = server.client.responses.create(
            model="any",
            instructions=SYSTEM,
            input=[*results, *user(question)],
            tool_choice=choice,
            **fields,
        )
        made = [one for one in reply.output if one.type == "function_call"]
        results = [
            {"type": "function_call_output", "call_id": one.call_id, "output": "3"} for one in made
        ]
        fields["previous_response_id"] = reply.id
        arguments = [json.loads(one.arguments) for one in made]
        yield reply.output_text, arguments, reply.usage.input_tokens, reply.usage.output_tokens


def by_messages(server, calls):
    turns, results = [], []
    tools = [{"name": "add", "input_schema": FUNCTION["parameters"]}] * calls
    for question in QUESTIONS:
        choice = {"type": "tool", "name": "add"} if calls and not turns else {"type": "auto"}
        turns += user([*results, {"type": "text", "text": question}])
        reply = server.anthropic.messages.create(
            model="any",
            max_tokens=40,
            system=SYSTEM,
            messages=turns,
            tools=tools,
            tool_choice=choice,
        )
        turns.append({"role": "assistant", "content": reply.content})
        made = [one for one in reply.content if one.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": one.id, "content": "3"} for one in made]
        text = "".join(one.text for one in reply.content if one.type == "text")
        read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        yield text, [one.input for one in made], read, reply.usage.output_tokens


def by_python(llm, calls):
    turns = [{"role": "system", "content": SYSTEM}]
    for question in QUESTIONS:
        choice = {"type": "function", "name": "add"} if calls and len(turns) == 1 else "auto"
        params = SamplingParams(max_tokens=40, temperature=0)
        answer = llm.chat(
            turns := [*turns, *user(question)], params, tools=[TOOL] * calls, tool_choice=choice
        )
        turns.append(answer.message)
        turns += [
            {"role": "tool", "tool_call_id": one.id, "content": "3"} for one in answer.tool_calls
        ]
        made = [one.arguments for one in answer.tool_calls]
        yield answer.content, made, answer.stats.prompt_tokens, len(answer.token_ids)


@pytest.mark.parametrize("calls", [False, True])
def test_one_conversation_gives_the_same_tokens_by_every_way(real, calls, monkeypatch, capsys):
    with LLM(SMALL, draft="none") as llm:
        expected = list(by_python(llm, calls))
    assert bool(expected[0][1]) == calls
    for way in (by_chat, by_responses, by_messages):
        assert list(way(real, calls)) == expected
    if not calls:
        typed = io.BufferedReader(io.BytesIO("\n".join(QUESTIONS).encode()))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(typed))
        assert run(["chat", "-m", SMALL, "--system", SYSTEM, "--max-tokens=40"]) == 0
        assert capsys.readouterr().out == "".join(f"{turn[0]}\n" for turn in expected)


def test_tokenizing_agrees_with_transformers(real):
    def post(path, **body):
        return json.loads(real.fetch(path, body).text)

    reference, text = AutoTokenizer.from_pretrained(SMALL), "añ 🦉<|im_end|> word" * 3000
    reply = post("/tokenize", prompt=text, return_token_strs=True)
    assert (reply["tokens"], reply["token_strs"]) == (
        reference.encode(text),
        reference.tokenize(text),
    )
    assert reply["count"] > reply["max_model_len"] == 8192
    assert post("/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    for opens in (True, False):
        rendered = reference.apply_chat_template(
            user("Hi"), add_generation_prompt=opens, tokenize=False
        )
        assert post("/tokenize", messages=user("Hi"), add_generation_prompt=opens)[
            "tokens"
        ] == reference.encode(rendered)
    assert post("/tokenize")["error"]["param"] == "prompt"
    assert post("/detokenize", tokens=[10**9])["error"]["param"] == "tokens"


@pytest.fixture(scope="module")
def parrot(roomy, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinker.jinja"
    template.write_text(THINKER.replace("\n", "\r\n"), encoding="utf-16")
    flags = [
        "--temperature=0",
        "--max-tokens=30",
        "--served-model-name=polly",
        "--chat-template",
        template,
    ]
    with serving(
        roomy, *flags, "--chat-template-kwargs", '{"enable_thinking": true}', program=PARROT
    ) as server:
        yield server


def test_the_flags_are_defaults_that_a_request_overrules(parrot):
    text = "x" * 50
    replies = parrot.chat(text), parrot.chat(text, max_tokens=-1), parrot.complete(ignore_eos=True)
    assert [one.usage.completion_tokens for one in replies] == [30, 51, 30]
    assert {one.model for one in replies} == {"polly", parrot.client.models.list().data[0].id}
    on, off = (parrot.chat(**given).usage.prompt_tokens for given in ({}, {"think": False}))
    assert off - on == len("<think></think>")


def test_reasoning_comes_apart_in_each_api(parrot):
    text = "<think>Hm.</think>Yes."
    thought, answer = parrot.client.responses.create(model="any", input=text).output
    assert (thought.content[0].text, answer.content[0].text) == ("Hm.", "Yes.")
    with parrot.client.responses.stream(
        model="any", input=text, reasoning={"summary": "auto"}
    ) as stream:
        assert stream.get_final_response().output[0].summary[0].text == "Hm."
    for display, shown in (("summarized", "Hm."), ("omitted", "")):
        thinking = {"type": "adaptive", "display": display}
        with parrot.anthropic.messages.stream(
            model="any", max_tokens=99, messages=user(text), thinking=thinking
        ) as stream:
            thought, answer = stream.get_final_message().content
        assert (thought.thinking, bool(thought.signature), answer.text) == (shown, True, "Yes.")
    off = {"messages": user("Hi"), "thinking": {"type": "disabled"}}
    counts = [
        parrot.anthropic.messages.count_tokens(model="any", **one)
        for one in (off, {"messages": user("Hi")})
    ]
    assert counts[0].input_tokens - counts[1].input_tokens == len("<think></think>")


@pytest.mark.parametrize(
    ("template", "fault"),
    [("{{ 1 +", "failed"), ("{{ 1 }}", "no message"), ("none.jinja", "cannot read")],
)
def test_a_bad_template_is_refused_at_the_start(roomy, capsys, template, fault):
    assert run(["serve", "-m", str(roomy), "--port=0", "--chat-template", template]) != 0
    assert fault in capsys.readouterr().err


SECRET, SERVED = "hunter2", ServedModel("any", 8, True, recalled={})
FIELDS = (
    "messages input prompt system instructions tools tool_choice stop stop_sequences seed top_k "
    "max_tokens text tokens thinking guided_regex guided_json grammar logit_bias metadata "
    "chat_template_kwargs previous_response_id speculation"
)
KEYS = "type role content text name function parameters input_schema format schema $ref pattern id"
WORDS = st.sampled_from(
    [
        SECRET,
        f"({SECRET}",
        "user",
        "function",
        "text",
        "json_schema",
        "tool_use",
        "custom",
        "reasoning",
    ]
)
VALUES = st.recursive(
    WORDS | st.integers(-1, 2),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([SECRET, *KEYS.split()]), inner, max_size=3)
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def chat(roomy):
    return Loaded(roomy).runtime.chat


@settings(max_examples=25)
@pytest.mark.parametrize("field", FIELDS.split())
@given(value=VALUES)
@example(value={SECRET: 1})
@example(value=[{"role": SECRET, "type": SECRET, "name": SECRET}])
def test_any_body_is_taken_or_refused_for_a_reason_that_can_be_logged(chat, field, value):
    for path, endpoint in ENDPOINTS.items():
        body = {"input": "Hi", "prompt": "Hi", "tokens": []}
        body |= {} if path == "/tokenize" else {"messages": user("Hi")}
        outcome = 400, ""
        try:
            endpoint.parse(chat, json.dumps(body | {field: value}).encode(), SERVED)
        except ApiError as error:
            outcome = error.status, error.logged
        assert (outcome[0], SECRET in outcome[1]) == (400, False)


def test_a_refusal_is_logged_with_its_reason(real):
    real.fetch(COMPLETIONS, {"prompt": "Hi", "seed": SECRET})
    real.fetch(COMPLETIONS, {"prompt": "Hi", "guided_json": {"type": SECRET}})
    real.fetch(COMPLETIONS, {"prompt": "Hi", "guided_regex": f"({SECRET}"})
    real.fetch("/api/tags%0A%1B[31m")
    assert f"to {COMPLETIONS} with 400: seed must be a whole number" in real.log
    assert r"to '/api/tags\n\x1b[31m' with 404" in real.log
    assert SECRET not in real.log
    for _ in range(150):
        real.fetch("/nowhere")
    assert real.log.count("refused") < 150
