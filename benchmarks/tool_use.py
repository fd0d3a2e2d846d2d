"""Six tasks through the `openai` client: a question, a tool call, its result, and an answer."""

import argparse
import json
import sys
from typing import Any, NamedTuple

from openai import OpenAI

from harness import listening


class Task(NamedTuple):
    question: str
    tool: str
    parameter: str
    result: dict[str, Any]
    expected: str  # in the answer. Only the tool's result could have told it


TASKS = (
    Task("What is the weather in Oslo?", "get_weather", "city", {"celsius": 17}, "17"),
    Task("What does one ACME share cost?", "get_share_price", "symbol", {"usd": 412}, "412"),
    Task("Where is my order A-1009?", "track_order", "order_id", {"city": "Leeds"}, "Leeds"),
    Task("What is Ann's extension?", "find_extension", "person", {"extension": 8841}, "8841"),
    Task("How many lines has main.py?", "count_lines", "path", {"lines": 263}, "263"),
    Task("Which gate is flight BA117 at?", "get_gate", "flight", {"gate": "C54"}, "C54"),
)


def _tool(task: Task) -> dict[str, Any]:
    schema = {"type": "object", "properties": {task.parameter: {"type": "string"}}}
    function = {"name": task.tool, "description": task.tool.replace("_", " ").capitalize()}
    function_with_schema = function | {"parameters": schema | {"required": [task.parameter]}}
    return {"type": "function", "function": function_with_schema}


def succeeds(client: OpenAI, task: Task, effort: str | None) -> bool:
    messages: list[Any] = [{"role": "user", "content": task.question}]
    options: dict[str, Any] = {"model": "any", "tools": list(map(_tool, TASKS)), "seed": 0}
    options |= {"max_tokens": 1000, "reasoning_effort": effort}
    asked = client.chat.completions.create(messages=messages, **options).choices[0].message
    calls: list[Any] = asked.tool_calls or []
    if [call.function.name for call in calls] != [task.tool]:
        print(f"{task.question} It did not call {task.tool}: {asked.content!r} {calls}")
        return False
    result = {"role": "tool", "tool_call_id": calls[0].id, "content": json.dumps(task.result)}
    messages += [asked, result]
    answer = client.chat.completions.create(messages=messages, **options).choices[0].message
    print(f"{task.question} {calls[0].function.arguments} {answer.content!r}", flush=True)
    return not answer.tool_calls and task.expected in (answer.content or "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    model = parser.parse_args().model
    with listening([sys.executable, "-m", "forerun", "serve", "-m", model]) as (address, _):
        client = OpenAI(base_url=f"{address}/v1", api_key="unused")
        for name, effort in (("off", "none"), ("on", None)):
            count = sum(succeeds(client, task, effort) for task in TASKS)
            print(f"With thinking {name}: {count} of {len(TASKS)}", flush=True)


if __name__ == "__main__":
    main()
