"""`forerun chat`."""

import io
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from forerun import LLM, SamplingParams
from forerun.chat.processor import ChatProcessor
from forerun.cli.app import run
from serving import user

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


def test_at_a_terminal_an_interrupt_ends_only_the_answer(roomy):
    ours, theirs = pty.openpty()

    def read_until(done):
        seen = b""
        while not done(seen):
            seen += os.read(ours, 4096)

    command = [sys.executable, "-m", "forerun", "chat", "-m", roomy, "--ignore-eos", "--threads=1"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            read_until(lambda seen: seen.endswith(b"> "))
            os.write(ours, b"Hello\n")
            read_until(lambda seen: len(seen) > 100)
            process.send_signal(signal.SIGINT)
            read_until(lambda seen: b"tokens/s" in seen and seen.endswith(b"> "))
            os.write(ours, b"/exit\n")
            assert process.wait(10) == 0
        finally:
            process.kill()
            os.close(ours)
