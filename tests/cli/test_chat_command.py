"""`forerun chat`."""

import contextlib
import io
import os
import re
import select
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from checkpoints import TEMPLATE
from forerun import LLM, SamplingParams
from forerun.chat.processor import ChatProcessor
from forerun.cli.app import run
from serving import PARROT, user
from systems import only_on_linux

ESCAPES, ANSWERED = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]"), "tokens/s.*>"

# Only letters, so that an answer's text turns back into the same tokens.
LETTERS = dict.fromkeys(range(64, 90), 30)


@pytest.fixture
def chat(tiny, capsys, monkeypatch):
    """Returns the answers, the lines on stderr, and the conversations that were answered."""
    asked, request = [], ChatProcessor.request

    def noting(self, prompt, *rest):
        asked.append((prompt, request(self, prompt, *rest)))
        return asked[-1][1]

    def call(typed, *flags):
        data = typed.encode() if isinstance(typed, str) else typed
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
        monkeypatch.setattr(ChatProcessor, "request", noting)
        bias = [f"--logit-bias={token}={value}" for token, value in LETTERS.items()]
        asked.clear()
        assert run(["chat", "-m", str(tiny), "--max-tokens=8", *bias, *flags]) == 0
        out, err = capsys.readouterr()
        return out.splitlines(), err.splitlines(), [prompt for prompt, one in asked if one.ended]

    return call


def test_earlier_turns_are_remembered_and_not_recomputed(chat, tiny):
    answers, notes, _ = chat("One\nTwo\n")
    messages = [*user("One"), {"role": "assistant", "content": answers[0]}, *user("Two")]
    expected = LLM(tiny).chat(messages, SamplingParams(max_tokens=8, logit_bias=LETTERS))
    assert answers[1] == expected.text
    first_prompt = int(re.search(r"prompt of (\d+)", notes[0])[1])
    assert f"({first_prompt + 7} cached)" in notes[1]


def test_the_oldest_turns_are_dropped_with_a_notice(chat):
    typed = "".join(f"{number}\n" for number in range(10))
    answers, notes, asked = chat(typed, "--context=128", "--system=S")
    assert [len(answer) for answer in answers] == [8] * 10
    assert any("oldest" in note for note in notes)
    assert max(map(len, asked)) > 2
    for number, messages in enumerate(asked):
        assert messages[0] == {"role": "system", "content": "S"}
        questions = [int(message["content"]) for message in messages[1::2]]
        assert questions == list(range(questions[0], number + 1))


def test_a_message_that_can_never_fit_costs_no_history(chat):
    _, notes, asked = chat(f"One\n{'x' * 300}\nTwo\n")
    assert "no room" in notes[1]
    assert [len(messages) for messages in asked] == [1, 3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_commands_and_several_lines(chat, encoding):
    typed = 'Añ\r\n\r\n/new\r\n"""Two\r\n\r\nlines"""\r\n/exit\r\nUnread\r\n'
    assert chat(typed.encode(encoding))[2] == [user("Añ"), user("Two\n\nlines")]


def test_help_and_history(chat):
    out, _, asked = chat("/help\nOne\n/history\n", "--system=S")
    assert (out[0].split()[0], asked[0][1:]) == ("/help", user("One"))
    assert out[-3:] == ["system: S", "user: One", f"assistant: {out[-4]}"]


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor

    def type(self, keys, until):
        """Returns what is shown, without escape sequences, up to where it matches."""
        os.write(self._descriptor, keys.encode())
        seen = b""
        while not re.search(
            until, shown := ESCAPES.sub(b"", seen).decode(errors="replace"), re.DOTALL
        ):
            assert select.select([self._descriptor], [], [], 60)[0], shown
            seen += os.read(self._descriptor, 4096)
        return shown


@contextlib.contextmanager
def terminal(folder, *flags, program=PARROT):
    ours, theirs = pytest.importorskip("pty").openpty()
    command = [sys.executable, *program, "chat", "--threads=1", *map(str, flags)]
    environment = os.environ | {"XDG_STATE_HOME": str(folder), "TERM": "xterm"}
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        try:
            (screen := Terminal(ours)).type("", ">")
            yield screen, process
            os.write(ours, b"/exit\r")
            assert process.wait(10) == 0
        finally:
            process.kill()
            os.close(ours)


def test_at_a_terminal_an_interrupt_ends_only_the_answer(roomy, tmp_path):
    with terminal(tmp_path, "-m", roomy, "--ignore-eos", program=["-m", "forerun"]) as (
        screen,
        process,
    ):
        screen.type("Hello\r", ".{200}")
        process.send_signal(signal.SIGINT)
        screen.type("", ANSWERED)


@only_on_linux  # whose variable moves the history
def test_a_paste_is_one_message_and_is_found_again_in_a_later_chat(roomy, tmp_path):
    with terminal(tmp_path, "-m", roomy) as (screen, _):
        for paste in ('\x1b[200~"""a\r\r/new\rb\x1b[201~', "one\r\rtwo"):
            screen.type(paste, "b|two")
            screen.type("\r", ANSWERED)
        assert "no command /hlep" in screen.type("/hlep\r", "lists them.*>")
        shown = screen.type("/history\r", "assistant.*assistant.*>").replace("\r", "")
        assert 'user: """a\n\n/new\nb\nassistant: """a\n\n/new\nb\nuser: one\n\ntwo\n' in shown
    [history] = tmp_path.glob("forerun/*")
    assert history.stat().st_mode & 0o777 == 0o600
    with terminal(tmp_path, "-m", roomy) as (screen, _):
        screen.type("\x12tw", "two")
        screen.type("\r", "two")
        assert "one\r\n\r\ntwo\r\n9 tokens" in screen.type("\r", ANSWERED)


def test_reasoning_is_shown_apart(roomy, tmp_path):
    folder = shutil.copytree(roomy, tmp_path / "thinker")
    (folder / "chat_template.jinja").write_text(TEMPLATE + "{# <think> #}", "utf-8")
    with terminal(tmp_path, "-m", folder, "--no-history") as (screen, _):
        shown = screen.type("<think>Hm.</think>Yes.\r", ANSWERED)
        assert "Thinking:\r\nHm.\r\n\r\nYes.\r\n" in shown
    assert not (tmp_path / "forerun").exists()


def test_the_commands_of_other_programs(chat):
    _, notes, asked = chat("One\n/clear\n/set x\n//set y\n/usr/bin?\n/bye\nUnread\n")
    assert [messages[-1]["content"] for messages in asked] == ["One", "/set y", "/usr/bin?"]
    assert (len(asked[1]), "there is no command /set x" in notes[1]) == (1, True)


@only_on_linux
def test_a_history_that_cannot_be_written_does_not_end_the_chat(roomy, tmp_path):
    with terminal(tmp_path, "-m", roomy) as (screen, process):
        psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (1, 1))
        assert "are not kept for later chats" in screen.type(
            "Hello\r", "^(?=.*not kept).*" + ANSWERED
        )
        assert "not kept" not in screen.type("Again\r", ANSWERED)
