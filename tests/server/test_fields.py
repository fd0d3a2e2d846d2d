"""No field of OpenAI's API, vLLM or llama.cpp is silently ignored if it would change the answer."""

import json
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params

from forerun import LLM, SamplingParams
from forerun.server.apis.openai.bodies import ChatBody, CompletionBody
from forerun.server.apis.openai.fields import FIELDS, FieldOutcome
from serving import CHAT, COMPLETIONS, serving, user
from tools import OK, TOOLS, as_schema

SHORT = {"messages": user("Hello"), "max_tokens": 2, "seed": 1}
UNIQUE = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}, "strict": True}
BRIEF = {"logit_bias": {ord(mark) - 33: 9 for mark in '"]},'}}  # a random model would ramble


@pytest.fixture(scope="module")
def server(roomy):
    with serving(roomy) as server:
        yield server


def names(outcome):
    return [name for name, rule in FIELDS.items() if rule.outcome is outcome]


def ask(server, path=CHAT, **fields):
    """The status, the header that names ignored fields, and the choices or the error."""
    response = server.fetch(path, (SHORT if path == CHAT else {"prompt": "a"}) | fields)
    body = json.loads(response.text)
    return response.status, response.headers["X-Forerun-Ignored"], body.get("choices", body)


def test_the_table_has_every_field_of_the_official_client_and_of_our_bodies():
    for module in (chat_params, text_params):
        assert module.CompletionCreateParamsStreaming.__annotations__.keys() <= FIELDS.keys()
    assert set(names(FieldOutcome.APPLIED)) == {
        *ChatBody.model_fields,
        *CompletionBody.model_fields,
    }


def test_the_docs_list_what_is_refused_and_what_is_named():
    page = (Path(__file__).parents[2] / "docs" / "requests.md").read_text("utf-8")
    listed = set(re.findall(r"`(\w+)[`.:]", page))
    assert set(FIELDS) - set(names(FieldOutcome.HARMLESS)) - listed == set()


def test_each_field_is_refused_or_named_as_the_table_says(server):
    plain = ask(server)
    for name in names(FieldOutcome.REFUSED):
        status, _, body = ask(server, **{name: 7})
        assert (status, body["error"]["param"]) == (400, name)
    for name in names(FieldOutcome.IGNORED):
        assert ask(server, **{name: 7}) == (200, name, plain[2])
        assert f"ignored: {name}\n" in server.log
    assert ask(server, COMPLETIONS, think=True, mirostat=2)[:2] == (200, "mirostat, think")
    streamed = server.fetch(CHAT, SHORT | {"stream": True, "typical_p": 0.5})
    assert streamed.headers["X-Forerun-Ignored"] == "typical_p"


def test_neutral_harmless_and_unknown_fields_change_nothing(server):
    quiet = {
        name: FIELDS[name].neutral[0]
        for name in names(FieldOutcome.REFUSED) + names(FieldOutcome.IGNORED)
    }
    quiet |= dict.fromkeys([*names(FieldOutcome.HARMLESS), "unheard_of"], 7)
    quiet |= {"grammar": "", "guided_choice": [], "stop_token_ids": [], "repeat_penalty": 1.0}
    quiet |= {"n_predict": -1, "top_k": -1, "min_tokens": 0, "reasoning_budget_tokens": -1}
    assert ask(server, **quiet) == ask(server) == (200, None, ask(server)[2])


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_salt_parts_the_prefix_cache_and_earlier_answers(server, path):
    def gains(salt):
        body = {"messages": user("Salt?")} if path == CHAT else {"prompt": "Pepper?"}
        body |= {"max_tokens": 30, "seed": 5, "ignore_eos": True, "cache_salt": salt}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        reply = server.fetch(path, body | {"speculation": {"draft_tokens": 4, "origins": True}})
        assert reply.headers["X-Forerun-Ignored"] is None
        return re.search(r'"cached_tokens": ?(\d+)', reply.text)[1] != "0", "shared-" in reply.text

    assert [gains(f"{path} sesame {number % 2}") for number in range(4)] == [
        *[(False, False)] * 2,
        *[(True, True)] * 2,
    ]
    assert ask(server, path, cache_salt="")[0] == 200
    for salt in (7, "sesame" * 200):
        status, _, body = ask(server, path, cache_salt=salt)
        assert (status, body["error"]["param"]) == (400, "cache_salt")
    assert "sesame" not in server.log + body["error"]["message"]


def test_a_grammars_error_does_not_quote_a_guess_from_another_answer(server):
    opening, asked = "one two three: ", {"speculation": {"draft_tokens": 8}, "max_tokens": 40}
    server.complete(**asked, guided_choice=[f"{opening}QQQQQQ"])
    # After the opening, the grammar wants an x, which is banned.
    dead_end = {"guided_regex": f"{opening}x", "logit_bias": {ord("x") - 33: -100}}
    before = server.metric("drafted_tokens_total", drafter="shared-lookup")
    status, _, body = ask(server, COMPLETIONS, **asked, **dead_end)
    assert server.metric("drafted_tokens_total", drafter="shared-lookup") > before
    assert status == 400
    assert "Q" not in body["error"]["message"] + server.log


OK_TEXT = r'\{\s*"ok"\s*:\s*(true|false)\s*\}'
GBNF = 'root ::= ("yes" | "no") " " digit+ "."\ndigit ::= [0-9]'
LARK = 'start: ("yes" | "no") " " /[0-9]+/ "."'


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object", "schema": OK}}, OK_TEXT),
        ({"response_format": {"type": "json_object"}, "guided_json": json.dumps(OK)}, OK_TEXT),
        ({"json_schema": OK}, OK_TEXT),
        ({"structured_outputs": {"json": OK}}, OK_TEXT),
        ({"structured_outputs": {"json_object": True}}, r"\{.*"),
        ({"guided_choice": ['añ "🦉"', "b/c"]}, 'añ "🦉"|b/c'),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_regex": r"^[a-c]{3}/[0-9]$"}, "[a-c]{3}/[0-9]"),
        ({"structured_outputs": {"regex": "[a-c]{3}"}}, "[a-c]{3}"),
        ({"grammar": GBNF}, r"(yes|no) [0-9]+\.?"),
        ({"guided_grammar": LARK}, r"(yes|no) [0-9]+\.?"),
        ({"structured_outputs": {"grammar": GBNF}}, r"(yes|no) [0-9]+\.?"),
        ({"allowed_token_ids": [64, 65]}, "[ab]{80}"),
    ],
)
def test_each_constraint_is_enforced_on_both_routes_with_or_without_guesses(
    server, fields, pattern
):
    fields = fields | {"seed": 3, "max_tokens": 80}
    plain, fast = (
        server.chat(**fields, speculation={"draft_tokens": length}).choices for length in (0, 4)
    )
    assert plain == fast
    assert re.fullmatch(pattern, plain[0].message.content, re.DOTALL)
    assert re.fullmatch(pattern, server.complete(**fields).choices[0].text, re.DOTALL)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice"),
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"grammar": "root ::= nothing"}, "grammar"),
        ({"structured_outputs": {"grammar": "start: ("}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"stop_token_ids": [258]}, "stop_token_ids"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
        (as_schema({"pattern": "("}), "response_format"),
        ({"response_format": UNIQUE}, "response_format"),
        ({"messages": [user("Hi")[0] | {"images": ["aGk="]}]}, "messages[0].images"),
        ({"messages": user([{"type": "image_url", "text": ""}])}, "messages[0].content"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(server, fields, param):
    status, _, body = ask(server, **fields)
    assert (status, body["error"]["param"]) == (400, param)


@pytest.mark.parametrize("tool", TOOLS)
def test_allowed_tools_narrow_the_choice(server, tool):
    name = tool["function"]["name"]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = server.chat(tools=TOOLS, tool_choice=choice, seed=1, parallel_tool_calls=False)
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == [name]


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Box(pydantic.BaseModel, extra="forbid"):
    kind: Literal["box"] = "box"
    holds: Annotated["Cat | Box", pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("kind", "relaxed"),
    [
        (Path, None),
        (bytes, None),
        (pydantic.UUID4, None),
        (Box, None),
        (dict[Annotated[str, pydantic.Field(pattern="^a")], int], None),
        (set[int], "uniqueItems"),
        (dict[Annotated[str, pydantic.Field(max_length=3)], int], "propertyNames"),
        (Annotated[str, pydantic.Field(pattern=re.compile(r"^(?!a).*$"))], "pattern"),
    ],
)
def test_everyday_schemas_are_taken_and_what_is_relaxed_is_named(server, kind, relaxed):
    schema = pydantic.create_model("Answer", it=(kind, ...)).model_json_schema()
    logged = len(server.log)

    def answers(strict):
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        tool["function"]["strict"] = strict
        options = BRIEF | {"seed": 2, "max_tokens": 400, "parallel_tool_calls": False}
        yield lambda: server.chat(**as_schema(schema, strict=strict), **options)
        yield lambda: server.chat(tools=[tool], tool_choice="required", **options)

    for answer in answers(strict=False):
        message = answer().choices[0].message
        value = json.loads(message.content or message.tool_calls[0].function.arguments)
        assert "it" in value
        if not relaxed:
            jsonschema.validate(value, schema)
        if kind is Box:
            Box.model_validate(value["it"])
    assert server.log[logged:].count(relaxed or "only in part") == 2 * bool(relaxed)
    for answer in answers(strict=True):
        if not relaxed:
            assert answer().choices
            continue
        with pytest.raises(openai.BadRequestError, match=relaxed):
            answer()


def test_minus_one_is_a_random_seed_and_no_limit(server, tiny):
    texts = {
        server.chat(seed=-1, max_tokens=30, ignore_eos=True).choices[0].message.content
        for _ in "ab"
    }
    assert len(texts) == 2
    for name in ("max_tokens", "max_completion_tokens", "n_predict"):
        reply = server.complete([1] * 8150, ignore_eos=True, **{name: -1})
        assert reply.usage.completion_tokens == 42
    llm = LLM(tiny, context=60)
    params = SamplingParams(seed=-1, max_tokens=-1, temperature=1, ignore_eos=True)
    first, second = llm.generate([[1], [1]], params)
    assert (len(first.token_ids), first.token_ids != second.token_ids) == (59, True)


@pytest.mark.parametrize("length", [0, 4])
def test_where_an_answer_ends(server, length):
    def answer(**fields):
        # These three tokens take turns: "a", the control token and "b".
        bias = {"logit_bias": {64: 100, 256: 99.5, 65: 99}, "presence_penalty": 2}
        options = {"temperature": 0, "allowed_token_ids": [64, 256, 65], "max_tokens": 12}
        reply = server.complete(**bias | options | fields, speculation={"draft_tokens": length})
        return reply.choices[0].text, reply.choices[0].finish_reason

    control = "<|im_start|>"
    whole, reason = answer(skip_special_tokens=False)
    before = whole[: whole.index(control)]
    assert answer() == (whole.replace(control, ""), reason) != (before, "stop")
    assert answer(stop=[control]) == (before, "stop")
    assert answer(stop_token_ids=[256], ignore_eos=True) == (before, "stop")
    assert answer(stop="b", include_stop_str_in_output=True)[0] == answer(stop="b")[0] + "b"
    eager = {"logit_bias": {257: 100}, "allowed_token_ids": [64, 257]}
    assert answer(**eager) == ("", "stop")
    assert (
        answer(**eager, min_tokens=5)
        == answer(**eager, min_tokens=5, stop="aa")
        == ("aaaaa", "stop")
    )


def test_each_offset_points_at_its_token(server):
    options = {"echo": True, "logprobs": 0, "allowed_token_ids": [64, 65, 256], "seed": 1}
    for prompt in ("<|im_start|>a b", [256, 64, 65]):
        [choice] = server.complete(prompt, **options).choices
        placed = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
        assert "<|im_start|>" in choice.logprobs.tokens[-16:]
        for number, (token, offset) in enumerate(placed):
            assert choice.text.startswith(token, offset) or (number and token == "<|im_start|>")


def test_half_a_character_is_replaced(server):
    def answer(text):
        return ask(server, messages=user(text), logprobs=True)

    assert answer("a\udc00 \ud83d") == answer("a\ufffd \ufffd") != answer("a  ")
    assert answer("\\udc00 🦉")[0] == 200
    assert answer("\\udc00 🦉") != answer("\ufffd 🦉")


def test_text_parts_have_a_newline_between_them(server):
    parts = [{"type": "text", "text": text} for text in ("Dear Ann", "Thanks")]
    joined = ask(server, messages=user("Dear Ann\nThanks"), logprobs=True)
    assert ask(server, messages=user(parts), logprobs=True) == joined


def test_an_answer_is_continued_as_a_raw_completion_of_its_open_turn(server):
    begun, options = "Red, orange, yel", {"seed": 4, "max_tokens": 20, "ignore_eos": True}
    messages = [*user("Hi"), {"role": "assistant", "content": begun}]
    reply = server.chat(messages, continue_final_message=True, **options)
    raw = server.complete(
        f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{begun}", **options
    )
    assert reply.choices[0].message.content == raw.choices[0].text
    assert reply.usage.prompt_tokens == raw.usage.prompt_tokens
