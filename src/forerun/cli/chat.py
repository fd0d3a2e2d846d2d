"""`forerun chat`."""

import contextlib
import re
import sys
from dataclasses import replace
from typing import Annotated

import typer

from forerun.chat.conversation import Conversation
from forerun.chat.messages import Message
from forerun.cli.answer_printer import AnswerPrinter
from forerun.cli.chat_input import QUOTES, at_terminal, messages
from forerun.cli.options import DiskCacheOption, ModelOptions, SamplingOptions, with_groups
from forerun.cli.statistics import statistics_line
from forerun.cli.terminal import show
from forerun.config import DEFAULT_MODEL
from forerun.engine.blocking_driver import BlockingDriver
from forerun.engine.request import Request
from forerun.errors import GenerationError, InputError
from forerun.runtime.placement import place_target
from forerun.runtime.runtime import load_runtime
from forerun.system.signals import interruptible
from forerun.utils.progress import say

# "/think" and "/no_think" are meant for the model.
_COMMAND = re.compile(r"/(?!think\b)[a-z?]+( .*)?", re.IGNORECASE)
_HELP = f"""\
/help      this list
/history   the conversation so far
/new       start again, as /clear does
/exit      leave, as /bye and Ctrl-D do

Enter sends a message, and a pasted text is one message. Alt-Enter begins a new line, and {QUOTES}
encloses several. The arrow keys and Ctrl-R find earlier messages. Ctrl-C ends an answer.
"""


@with_groups
def chat(
    model: ModelOptions,
    sampling: SamplingOptions,
    name: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="The same as --model.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    history: Annotated[
        bool, typer.Option(help="Keep what you type, for the arrow keys in later chats.")
    ] = True,
    disk_cache: DiskCacheOption = "auto",
) -> None:
    """Hold a conversation in the terminal. Ctrl-C ends an answer."""
    if name is not None and model.model not in (name, DEFAULT_MODEL):
        raise InputError("two models are named; leave one out")
    model = model if name is None else replace(model, model=name)
    params, config = sampling.params(), model.config(disk_cache)
    target = place_target(config)
    if target.model.encoder.template is None:
        raise InputError(f"{target.name} has no chat template; use forerun generate")
    runtime = load_runtime(config, target)
    if at_terminal():
        say(f"{target.name}, {runtime.target.description}; /help lists the commands")
    driver = runtime.driver()
    conversation = Conversation(runtime.chat, runtime.target.context, params, system)
    for message in messages(history):
        match message:
            case "/exit" | "/quit" | "/bye":
                return
            case "/new" | "/clear":
                conversation.clear()
            case "/help" | "/?":
                show(_HELP)
            case "/history":
                show("".join(f"{m['role']}: {m['content']}\n" for m in conversation.messages))
            case _ if _COMMAND.fullmatch(message):
                say(f"there is no command {message}; /help lists them, and /{message} sends it")
            case _:
                is_escaped = _COMMAND.fullmatch(message[1:]) and message.startswith("/")
                _take_turn(driver, conversation, message[1:] if is_escaped else message)


def _take_turn(driver: BlockingDriver, conversation: Conversation, message: str) -> None:
    try:
        request, dropped = conversation.ask(message)
        if dropped:
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            say(f"the context is full, so the oldest {turns} had to be dropped")
        conversation.add_turn(message, _answer(driver, request))
        if len(request.sequence.tokens) == driver.engine.target.context:
            say(
                "the answer has reached the end of the context; see --context, or begin a /new chat"
            )
    except (InputError, GenerationError) as error:
        say(f"error: {error}")


def _answer(driver: BlockingDriver, request: Request) -> Message:
    printer, reasoning, content = AnswerPrinter(separate_reasoning=sys.stdout.isatty()), "", ""
    guard = interruptible() if at_terminal() else contextlib.nullcontext()
    with guard, contextlib.closing(driver.run([request], progress=True)) as chunks:
        for chunk in chunks:
            reasoning, content = reasoning + chunk.reasoning, content + chunk.content
            printer.show(chunk)
    printer.finish()
    print(statistics_line(request.stats, driver.engine), file=sys.stderr)
    return {"role": "assistant", "content": content, "reasoning_content": reasoning or None}
