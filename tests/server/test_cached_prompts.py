"""What keeps a server from reading a prompt twice, and how it shows a reading."""

import json

import pytest

from forerun.kv.disk.disk_store import prefix_folder
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, serving, user
from systems import interrupt

LONG = "All work and no play. " * 50
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "neg")]


@pytest.fixture(scope="module")
def server(roomy):
    with serving(roomy, "--disk-cache=off") as server:
        yield server


def usage_of(server, path=CHAT, headers=None, **fields):
    """The prompt's tokens, and how many of them were read."""
    body = {"max_tokens": 1, "max_output_tokens": 1} | fields
    usage = json.loads(server.fetch(path, body, headers).text)["usage"]
    details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
    total = usage.get("prompt_tokens") or usage["input_tokens"]
    return total, total - details["cached_tokens"]


@pytest.mark.parametrize(("flags", "others"), [([], False), (["--disk-cache=1GB"], True)])
@pytest.mark.usefixtures("cache")
def test_a_restart_keeps_only_this_machines_prompts_unless_asked(roomy, flags, others):
    callers = [
        {},
        {"X-Forwarded-For": "203.0.113.7"},
        {"Via": "1.1 proxy"},
        {"Host": "llm.example"},
    ]
    for _ in range(2):
        with serving(roomy, *flags) as server:
            read = [
                usage_of(server, headers=headers, messages=user(f"{number}. {LONG}"))[1]
                for number, headers in enumerate(callers)
            ]
            interrupt(server.process)
            assert server.process.wait(30) == 0
    assert [count <= 32 for count in read] == [True] + [others] * 3
    assert len(list(prefix_folder().iterdir())) < 40 * (4 if others else 1)


def test_tool_choice_leaves_the_prompt_alone(server):
    allowed = {"mode": "auto", "tools": TOOLS[1:]}
    total, _ = usage_of(server, messages=user("Hi"), tools=TOOLS)
    for choice in (
        "none",
        "required",
        TOOLS[1],
        {"type": "allowed_tools", "allowed_tools": allowed},
    ):
        assert usage_of(server, messages=user("Hi"), tools=TOOLS, tool_choice=choice) == (total, 1)


def test_the_billing_line_is_dropped_in_every_api(server):
    def system(content, role="system"):
        return {"messages": [{"role": role, "content": content}, *user("Hi")]}

    line, text = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;", "Be brief."
    total, _ = usage_of(server, **system(text))
    parts = [{"type": "text", "text": one} for one in (line, text)]
    apart = {"messages": [system(line)["messages"][0], *system(text)["messages"]]}
    for fields in (system(f"{line}\n\n{text}"), system(parts, "developer"), apart):
        assert usage_of(server, **fields) == (total, 1)
    assert usage_of(server, RESPONSES, instructions=f"{line}\n{text}", input="Hi") == (total, 1)
    assert usage_of(server, messages=user(line))[0] > len(line)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_a_stream_says_how_far_its_prompt_has_been_read(server, path):
    def progress(text, **fields):
        prompt = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}
        body = prompt.get(path, {"messages": user(text)}) | {"stream": True, "cache_salt": path}
        reply = server.fetch(path, body | {"max_tokens": 2, "max_output_tokens": 2} | fields)
        lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")]
        return [
            one["prompt_progress"] for one in map(json.loads, lines) if "prompt_progress" in one
        ]

    assert progress(LONG) == []
    *earlier, last = progress(LONG * 3, return_progress=True)
    assert last.keys() == {"total", "cache", "processed", "time_ms"}
    assert len(LONG) <= last["cache"] < 3 * len(LONG) <= last["total"] == last["processed"]
    assert all(one["processed"] < last["total"] for one in earlier)


def test_the_official_clients_read_such_a_stream(server):
    chunks = list(server.chat(LONG, stream=True, max_tokens=2, return_progress=True))
    assert chunks[0].prompt_progress["total"] > len(LONG)
    asked = {"model": "any", "extra_body": {"return_progress": True}}
    with server.client.responses.stream(input=LONG, max_output_tokens=2, **asked) as stream:
        assert list(stream)[-1].response.usage.output_tokens
    with server.anthropic.messages.stream(messages=user(LONG), max_tokens=2, **asked) as stream:
        assert stream.get_final_message().usage.output_tokens
