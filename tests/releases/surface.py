"""Lists what a program can depend on, as one line of text for each fact."""

import dataclasses
import inspect
import json

import typer
from prometheus_client.parser import text_string_to_metric_families

import forerun
from forerun.cli.app import app
from serving import CHAT, COMPLETIONS, user

ADMIN = {"Authorization": "Bearer root"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}
# No field takes this value, so a server that still reads the field refuses it.
NONSENSE = [[{"no": 1}]]


def python_api():
    for name in forerun.__all__:
        kind = getattr(forerun, name)
        yield f"{name} is an exception" if issubclass(kind, Exception) else name
        if dataclasses.is_dataclass(kind):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
        for member, value in vars(kind).items():
            if isinstance(value, property):
                yield f"{name}.{member}"
            elif inspect.isfunction(value) and (member == "__init__" or member[0] != "_"):
                yield from _parameters(f"{name}.{member}", value)


def _parameters(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{name} requires {[one.name for one in parameters if one.default is one.empty]}"
    for place, one in enumerate(parameters):
        passed = "by keyword" if one.kind == one.KEYWORD_ONLY else f"at {place}"
        default = "" if one.default is one.empty else f"={one.default!r}"
        yield f"{name}({one.name}{default}) {passed}"


def command_line(command=None, name="forerun"):
    command = command or typer.main.get_command(app)
    yield f"{name} requires {[one.opts for one in command.params if one.required]}"
    for one in command.params:
        manner = "switch" if getattr(one, "is_flag", False) else "list" if one.multiple else "value"
        for spelling in one.opts:
            yield f"{name} {spelling}: {manner}, default {one.default!r}, variable {one.envvar}"
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from command_line(subcommand, f"{name} {inner}")


def shape(value, path=""):
    """The path and type of each value in a JSON document, other than null."""
    if isinstance(value, dict):
        return {line for key, inner in value.items() for line in shape(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {line for inner in value for line in shape(inner, f"{path}[]")}
    kind = {str: "text", bool: "flag", int: "number", float: "number"}.get(type(value))
    return {f"{path}: {kind}"} if kind else set()


def replies(server, drafter):
    """The server needs the admin key "root". It is left running `drafter`."""
    asked = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
    chat = asked | {"messages": user("Hi"), "logprobs": True, "top_logprobs": 1}
    # Every token is "a", which the logprobs then have as their key.
    text = asked | {"prompt": "aa", "logprobs": 0, "echo": True, "logit_bias": {64: 100}}
    calling = {"messages": user("Hi"), "tools": [TOOL], "tool_choice": "required", "seed": 1}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    streamed["speculation"] = {"origins": True}
    bodies = [(CHAT, chat), (CHAT, calling), (COMPLETIONS, text)]
    card = json.loads(server.fetch("/v1/models").text)["data"][0]
    for method, path, body in [
        ("PUT", "/admin/drafter", {"draft": str(drafter)}),
        *(("POST", path, body | extra) for path, body in bodies for extra in ({}, streamed)),
        ("POST", CHAT, {"messages": user("a" * 9999)}),
        ("HEAD", "/health", None),
        *(("GET", path, None) for path in ("/", "/health", "/v1/models", "/admin/drafter")),
        ("GET", f"/v1/models/{card['id']}", None),
    ]:
        reply = server.fetch(path, body, ADMIN, method)
        kind = reply.headers.get_content_type()
        label = f"{method} {path} {reply.status} {kind}"
        yield label
        events = (line.removeprefix("data: ") for line in reply.text.splitlines())
        for event in events if kind != "text/html" else ():
            if event.startswith("{"):
                yield from (f"{label} {line}" for line in shape(json.loads(event)))


def is_read(server, path, field):
    """Whether the server looks at a field such as "speculation.origins"."""
    value = NONSENSE
    for name in reversed(field.split(".")):
        value = {name: value}
    reply = server.fetch(path, {"messages": user("Hi"), "prompt": "Hi", "max_tokens": 1} | value)
    return reply.status == 400 and json.loads(reply.text)["error"]["param"].startswith(field)


def metrics(server):
    for family in text_string_to_metric_families(server.fetch("/metrics").text):
        for sample in family.samples if family.name.startswith("forerun") else ():
            yield f"{sample.name}{sorted(sample.labels)}: {family.type}"
