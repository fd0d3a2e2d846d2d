"""Closing, asyncio, constraints, tools and several choices in the Python API."""

import asyncio
import contextlib
import dataclasses
import gc
import io
import multiprocessing
import re
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Literal

import psutil
import pydantic
import pytest

import forerun
from checkpoints import TEMPLATE, assert_idle
from forerun import LLM, ForerunError, SamplingParams
from forerun.chat.templates.template_sandbox import SandboxedTemplate
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.utils import progress
from parrot import load_parrot
from serving import user
from systems import not_on_windows
from tools import ADD, OK, TOOLS
from waiting import until

SEEDED = SamplingParams(max_tokens=12, temperature=1, seed=1, ignore_eos=True)
ENDLESS = SamplingParams(ignore_eos=True)


class Doubt(pydantic.BaseModel):
    sure: bool


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    doubt: Doubt


@pytest.fixture(scope="module")
def llm(roomy):
    with LLM(roomy) as llm:
        yield llm


@pytest.fixture
def parrot(roomy, tmp_path, monkeypatch):
    folder = shutil.copytree(roomy, tmp_path / "thinker")
    (folder / "chat_template.jinja").write_text(TEMPLATE + "{# <think> #}", "utf-8")
    monkeypatch.setattr(NativeLoader, "load", load_parrot)
    return LLM(folder, draft="lookup")


def test_importing_loads_nothing_and_knows_the_version():
    code = (
        "import sys; before = set(sys.modules); import forerun; print(*set(sys.modules) - before)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert {name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names} == {
        "forerun"
    }
    assert forerun.__version__ == version("forerun")


def test_closing_frees_everything_though_a_stream_is_open(roomy):
    SandboxedTemplate("")  # starts the worker that all tests share, which outlives each `LLM`
    children = set(psutil.Process().children())
    with LLM(roomy) as llm:
        llm.generate("Hi", SamplingParams(choice=["a", "b"]))
        target, begun, waiting = (
            weakref.ref(llm._runtime.target),
            llm.stream("Hi", ENDLESS),
            llm.stream("Hi"),
        )
        next(begun)
    assert (target(), llm.context) == (None, 8192)
    assert set(psutil.Process().children()) <= children
    for use in (
        lambda: list(begun),
        lambda: next(waiting),
        lambda: llm.generate("Hi"),
        lambda: asyncio.run(llm.agenerate("Hi")),
    ):
        with pytest.raises(ForerunError, match="closed"):
            use()
    llm.close()


def test_closing_ends_the_requests_of_other_threads(roomy):
    llm = LLM(roomy)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(llm.generate, "Hi", ENDLESS) for _ in range(3)]
        until(lambda: llm._driver.engine.state().running == 3, 10)
        llm.close()
        assert ["closed" in str(call.exception(10)) for call in calls] == [True] * 3


def test_tasks_make_one_batch_and_get_the_same_answers(llm):
    prompts, widest = [f"Question {number}" for number in range(30)], 0
    params = dataclasses.replace(SEEDED, max_tokens=100)

    async def streamed(prompt):
        nonlocal widest
        tokens = []
        async for chunk in llm.astream(prompt, params):
            tokens.append(chunk.token_id)
            widest = max(widest, llm._driver.engine.state().running)
        return tokens

    async def main():
        each = await asyncio.gather(*map(streamed, prompts))
        return each, await llm.agenerate(prompts, params), await llm.agenerate(prompts[0], params)

    each, batch, one = asyncio.run(main())
    expected = [answer.token_ids for answer in llm.generate(prompts, params)]
    assert each == [answer.token_ids for answer in batch] == expected
    assert (one.token_ids, widest > 20) == (expected[0], True)


def test_a_cancelled_task_ends_only_its_own_request(llm):
    async def main():
        endless = asyncio.create_task(llm.agenerate("Hi", ENDLESS))
        tokens = []
        async for chunk in llm.astream("Ho", SEEDED):
            tokens.append(chunk.token_id)
            if len(tokens) == 5:
                endless.cancel()
        async with contextlib.aclosing(llm.astream("Hu", ENDLESS)) as chunks:
            await anext(chunks)
        return tokens, endless.cancelled()

    assert asyncio.run(main()) == (llm.generate("Ho", SEEDED).token_ids, True)
    assert_idle(llm._driver.engine)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"json_schema": Verdict}, r'\{"mood":"(good|bad)","doubt":\{"sure":(true|false)\}\}'),
        ({"json_schema": OK}, r'\{"ok":(true|false)\}'),
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"choice": ["red", "añ"]}, "red|añ"),
        ({"grammar": 'root ::= "a" ("b" | "c")'}, "a[bc]"),
    ],
)
def test_a_constraint_holds_in_every_choice(llm, form, pattern, raw):
    answer = llm.generate("Hi", SamplingParams(temperature=1, seed=1, n=3, **form), raw=raw)
    assert [
        bool(re.fullmatch(pattern, "".join(one.content.split()))) for one in answer.choices
    ] == [True] * 3


def test_speculation_changes_nothing_in_a_batch_that_shares_a_grammar(roomy):
    params = SamplingParams(json_schema=Verdict, temperature=1, seed=1, n=2, logprobs=0)
    prompts, plain = ["Hi", "Ho", "Hi"], LLM(roomy, draft="none")
    expected = [one for prompt in prompts for one in plain.generate(prompt, params).choices]
    batch = asyncio.run(LLM(roomy, draft="self", draft_tokens=4).agenerate(prompts, params))
    answers = [one for answer in batch for one in answer.choices]
    assert [one.logprobs for one in answers] == [one.logprobs for one in expected]
    assert all(one.stats.accepted_tokens for one in answers)


def test_a_batch_with_one_schema_needs_one_process(llm, monkeypatch):
    workers, forks = llm._runtime.chat.workers, []
    monkeypatch.setattr(
        workers,
        "new",
        lambda task, new=workers.new, **how: forks.append(task) or new(task, **how),
    )
    answers = llm.generate(list(map(str, range(50))), SamplingParams(choice=["yes", "no"]))
    assert ({answer.text for answer in answers} <= {"yes", "no"}, len(forks)) == (True, 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0},
        {"json_schema": "{}"},
        {"json_schema": int},
        {"json_schema": {"a": {1}}},
        {"regex": 1},
        {"choice": "ab"},
        {"choice": []},
        {"regex": "a", "grammar": "b"},
    ],
)
def test_bad_parameters_are_named(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        SamplingParams(**fields)


@pytest.mark.parametrize(
    "options",
    [
        {"tools": TOOLS[0]},
        {"tools": [len]},
        {"tools": TOOLS * 2},
        {"tools": TOOLS, "raw": True},
        {"tool_choice": "required"},
    ],
)
def test_bad_tools_are_refused(llm, options):
    with pytest.raises(ValueError, match=r"tool|same name"):
        llm.generate("Hi", SEEDED, **options)


def test_several_choices(llm):
    three = dataclasses.replace(SEEDED, n=3)
    several, single = llm.generate(["Hi", "Hi"], [three, SEEDED])
    tokens = [one.token_ids for one in several.choices]
    assert (len(set(map(tuple, tokens))), [one.token_ids for one in single.choices]) == (
        3,
        tokens[:1],
    )
    chunks = list(llm.stream("Hi", three))
    assert [[one.token_id for one in chunks if one.index == index] for index in range(3)] == tokens


def test_text_stays_whole_beside_its_parts(parrot):
    text = f"<think>Hm.</think>So: <tool_call>{ADD}</tool_call>"
    chunks = list(parrot.stream(text, tools=TOOLS))
    answer = chunks[-1].completion
    assert (answer.text, answer.reasoning, answer.content.strip(), answer.finish_reason) == (
        text,
        "Hm.",
        "So:",
        "tool_calls",
    )
    for part in ("text", "reasoning", "content"):
        assert "".join(getattr(chunk, part) for chunk in chunks) == getattr(answer, part)
    [call] = answer.tool_calls
    assert (call.name, call.arguments) == ("add", {"a": 1, "b": 2})
    turns = [*user(text), answer.message, {"role": "tool", "tool_call_id": call.id, "content": "3"}]
    assert parrot.chat(turns, tools=TOOLS).content == "<tool_response>3</tool_response>"
    assert parrot.generate(text).tool_calls == []


@pytest.mark.parametrize(
    ("patience", "wanted", "shown"), [(0, True, True), (0, False, False), (99, True, False)]
)
def test_only_a_long_batch_shows_a_bar(llm, monkeypatch, patience, wanted, shown):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", patience)
    llm.generate(["a", "b"], SEEDED, progress=wanted)
    assert ("2 answers" in terminal.getvalue()) == shown


@not_on_windows
def test_a_forked_child_has_grammars_of_its_own_and_does_not_hold_up_closing(roomy):
    params, context = SamplingParams(regex="[a-z]{60}"), multiprocessing.get_context("fork")
    llm, (ours, theirs) = LLM(roomy), context.Pipe()
    expected, begun = llm.generate("Hi", params).text, llm.stream("Hi", params)
    first = next(begun).text

    def work():
        begun.close()
        theirs.send(llm.generate("Hi", params).text)
        gc.collect()
        theirs.poll(60)

    child = context.Process(target=work, daemon=True)
    child.start()
    assert ours.poll(60)
    assert ours.recv() == first + "".join(chunk.text for chunk in begun) == expected
    llm.close()
    assert child.is_alive()
    ours.send(None)
    child.join()
