"""Tools, schemas and reasoning through the chat layer alone, with no server."""

import itertools
import json
import shutil

import pytest
from tokenizers import Tokenizer

from checkpoints import TEMPLATE, edit_json
from forerun import SamplingParams
from forerun.chat.answers.events import End, ReasoningDelta, TextDelta, ToolCall
from forerun.chat.grammars.constraint import Constraint
from forerun.chat.query import Query
from forerun.config import parse_config
from forerun.engine.blocking_driver import BlockingDriver
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.runtime.runtime import load_runtime
from forerun.speculation.draft import Draft
from forerun.speculation.proposers.lookup import LookupProposer
from parrot import load_parrot
from tools import NEG, OK, TOOLS

ASKED = SamplingParams(max_tokens=200)


@pytest.fixture
def events(roomy, tmp_path, monkeypatch):
    """Of a thinking model that says the question back, with runs of deltas joined."""
    folder = shutil.copytree(roomy, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE + "{# </think> #}")
    monkeypatch.setattr(NativeLoader, "load", load_parrot)
    runtime = load_runtime(parse_config(folder, draft="none"))

    def answer(text, params=ASKED, **fields):
        [(request, parser)] = runtime.chat.prepare(Query(prompts=[text], params=params, **fields))
        chunks, joined = BlockingDriver(runtime.engine()).run([request]), []
        for kind, run in itertools.groupby((e for c in chunks for e in parser.push(c)), type):
            alike, deltas = list(run), kind in (TextDelta, ReasoningDelta)
            joined += [kind("".join(event.text for event in alike))] if deltas else alike
        return joined

    return answer


def test_an_answer_comes_apart_only_if_that_is_asked_for(events):
    text = f"<think>Hm.</think>So: <tool_call>{NEG}</tool_call>"
    assert events(text) == [TextDelta(text), End("stop")]
    assert events(text, tools=TOOLS, splits_answer=True) == [
        ReasoningDelta("Hm."),
        TextDelta("So:"),
        ToolCall("neg", '{"x": 3}'),
        End("tool_calls"),
    ]


def test_constraints_are_enforced(events):
    text, end = events('{"ok": true}, and more', constraint=Constraint(schema=OK))
    assert (json.loads(text.text), end) == ({"ok": True}, End("stop"))
    one_call = Constraint(must_call=True, parallel_calls=False)
    *_, call, end = events(
        "<think>Hm.</think>No call.", tools=TOOLS[1:], constraint=one_call, splits_answer=True
    )
    assert (call.name, end) == ("neg", End("tool_calls"))


def test_stop_strings_pass_over_reasoning_from_python_too(events):
    params = SamplingParams(stop="\n\n")
    text = "<think>a\n\nb</think>\n\nYes."
    assert events(f"{text}\n\nNo.", params) == [TextDelta(text), End("stop")]


def test_a_tokenizer_with_more_tokens_than_the_model_takes_a_schema(roomy, tmp_path):
    folder = shutil.copytree(roomy, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    runtime = load_runtime(parse_config(folder))
    query = Query(prompts=["Hi"], params=ASKED, constraint=Constraint(schema=OK))
    [(request, _)] = runtime.chat.prepare(query)
    *_, last = BlockingDriver(runtime.engine()).run([request])
    assert json.loads(last.completion.text).keys() == {"ok"}


def test_lookup_follows_a_file_into_a_json_string(roomy):
    chat, text = load_runtime(parse_config(roomy)).chat, 'a = "bc"\nde = 1\n\tfg\n' + "hij\nklm\n"
    messages = [{"role": "user", "content": "Copy it."}, {"role": "tool", "content": text}]
    prompt = chat.prepare(Query(prompts=[messages], params=ASKED, tools=TOOLS))[0].request.sequence
    answer = chat.tokenizer.encode(json.dumps(text))
    prompt.tokens += answer[:3]
    LookupProposer().chain([draft := Draft(prompt, 99, 99)])
    assert draft.tokens[1:] == answer[3:]
    assert not chat.request(messages, ASKED).sequence.escaped
