"""The server on a model that says each message back, so that the right answer is known."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from serving import PARROT, serving, user
from tools import ADD, AS_OK, NEG, TOOLS, calls_of

CALLS = f"<tool_call>{ADD}</tool_call>\n<tool_call>{NEG}</tool_call>"


@pytest.fixture(scope="module")
def server(roomy):
    with serving(roomy, "--draft", "lookup", program=PARROT) as server:
        yield server


def guessing(text, length=64):
    return {
        "temperature": 0,
        "prediction": {"type": "content", "content": text},
        "speculation": {"draft_tokens": length},
    }


@pytest.mark.parametrize("length", [0, 5, 64])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_two_calls_arrive_whole_in_a_stream_as_without_one(server, length, choice):
    options = guessing(CALLS, length) | {"tools": TOOLS, "tool_choice": choice}
    [whole] = server.chat(CALLS, **options).choices
    with server.client.chat.completions.stream(
        model="any", messages=user(CALLS), extra_body=options
    ) as stream:
        [streamed] = stream.get_final_completion().choices
    for answer in (whole, streamed):
        assert calls_of(answer.message) == [("add", {"a": 1, "b": 2}), ("neg", {"x": 3})]
        assert (answer.finish_reason, answer.message.content or None) == ("tool_calls", None)
        assert len({call.id for call in answer.message.tool_calls}) == 2
    assert [call.index for call in streamed.message.tool_calls] == [0, 1]


def test_tool_choice_is_obeyed(server):
    def ask(text, **options):
        return server.chat(text, tools=TOOLS, temperature=0, **options).choices[0].message

    assert ask("No call.").content == "No call."
    forbidden = ask(CALLS, tool_choice="none")
    assert (forbidden.tool_calls, "<tool_call>" in forbidden.content) == (None, False)
    assert calls_of(ask("No call.", tool_choice="required"))
    named = {"type": "function", "function": {"name": "neg"}}
    assert [name for name, _ in calls_of(ask(CALLS, tool_choice=named))] == ["neg"]
    assert [name for name, _ in calls_of(ask(CALLS, parallel_tool_calls=False))] == ["add"]
    assert len(ask(CALLS, response_format=AS_OK).tool_calls) == 2
    assert ask('{"ok": true}', response_format=AS_OK).content == '{"ok": true}'


def test_a_calls_result_can_be_sent_back(server):
    asked = server.chat(CALLS, tools=TOOLS, temperature=0).choices[0].message
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "3"}
    reply = server.chat([*user(CALLS), asked, result], tools=TOOLS, temperature=0)
    assert reply.choices[0].message.content == "<tool_response>3</tool_response>"


@pytest.mark.parametrize(
    "guess", ['{"ok": maybe}', '{"ok": true}<|im_end|> more', '{"ok": true}, ']
)
@pytest.mark.parametrize("length", [4, 64, "auto"])
def test_guesses_outside_the_grammar_leave_no_trace(server, guess, length):
    reply = server.chat('{"ok": true}, more', response_format=AS_OK, **guessing(guess, length))
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ('{"ok": true}', "stop")


def test_a_json_object_is_one_whatever_the_model_wants(server):
    reply = server.chat(
        '{"a": [1, 2]] oh',
        response_format={"type": "json_object"},
        temperature=0,
        logit_bias={92: 5},
    )
    assert json.loads(reply.choices[0].message.content) == {"a": [1, 2]}


def test_a_prediction_is_accounted_for(server):
    details = server.chat("abcdefgh", **guessing("abcdeXYZ")).usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens >= 3) == (
        4,
        True,
    )


@pytest.mark.parametrize("length", range(7))
def test_a_stream_has_whole_characters_and_nothing_of_a_stop_string(server, length):
    options = guessing("añ 🦊 森 red green", length) | {"stop": "en bl", "stream": True}
    chunks = server.chat("añ 🦉 森 red green blue", **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "añ 🦉 森 red gre"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("NaN", {}, "not finite"),
        ("{}", {"response_format": AS_OK, "logit_bias": {ord("{") - 33: -100}}, "logit_bias bans"),
    ],
)
def test_a_request_with_nothing_to_sample_ends_alone(server, stream, text, options, cause):
    long = "all is well " * 40
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(server.chat, long, **guessing("", 0))
        with pytest.raises(openai.APIError, match=cause):
            list(server.chat(text, stream=stream, **options))
        assert neighbour.result().choices[0].message.content == long
    server.await_idle()
