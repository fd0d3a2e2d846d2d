"""The command, as a process where that matters."""

import hashlib
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from checkpoints import SMALL, TEMPLATE, make_checkpoint
from forerun import LLM, SamplingParams
from forerun.cli.app import run
from forerun.cli.statistics import statistics_line
from forerun.cli.terminal import escape_controls
from forerun.utils import progress
from loaded import Loaded
from systems import INTERRUPTIBLE, STOP, interrupt

COMMAND = [sys.executable, "-m", "forerun", "generate"]


def forerun(*arguments, **environment):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
    )


@pytest.fixture
def generate(tiny, capsys):
    def call(*arguments):
        status = run(["generate", "-m", str(tiny), "--max-tokens=12", *map(str, arguments)])
        return status, *capsys.readouterr()

    return call


def test_the_text_goes_to_stdout_and_one_line_of_statistics_to_stderr(tiny, generate):
    status, out, err = generate("Hi", "--draft", tiny, "--draft-tokens", 3)
    assert (status, out) == (0, LLM(tiny).generate("Hi", SamplingParams(max_tokens=12)).text + "\n")
    [line] = err.splitlines()
    assert re.search(
        r"tokens/s, an estimated [\d.]+ times plain decoding, 3.00 tokens a pass", line
    )


def test_the_estimate_is_the_speed_over_that_of_one_row_a_pass(tiny):
    llm = Loaded(tiny, draft=tiny, cost=lambda rows: 0.05)
    stats = llm.generate("Hi", SamplingParams(max_tokens=41, ignore_eos=True)).stats
    stats.decode_seconds = 0.5  # for 40 tokens, which plain decoding makes in 2 s
    estimate = re.search(r"estimated ([\d.]+) times", statistics_line(stats, llm.engine))
    assert float(estimate[1]) == pytest.approx(4, abs=0.5)


def test_json_and_every_sampling_flag(tiny, generate):
    options = {
        "temperature": 1.5,
        "top_k": 50,
        "top_p": 0.9,
        "min_p": 0.01,
        "seed": 4,
        "stop": "zz",
    }
    options |= {"repetition_penalty": 1.2, "frequency_penalty": 1, "presence_penalty": 0.5}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    _, out, _ = generate("Hi", "--system=S", "--json", "--logprobs=2", "--logit-bias=7=4", *flags)
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    params = SamplingParams(max_tokens=12, logprobs=2, logit_bias={7: 4}, **options)
    expected, printed = LLM(tiny).chat(messages, params), json.loads(out)
    for name in ("text", "token_ids", "finish_reason"):
        assert printed[name] == getattr(expected, name)
    assert [one["logprob"] for one in printed["logprobs"]] == [e.logprob for e in expected.logprobs]
    assert set(printed["stats"]) == {
        *("prompt_tokens", "completion_tokens", "target_passes", "drafted_tokens"),
        *("accepted_tokens", "prefill_seconds", "decode_seconds", "cached_tokens"),
        "shared_passes",
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_on_standard_input(generate, monkeypatch, encoding):
    data = "añ\r\nb\r\n\r\n".encode(encoding)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert generate("-")[:2] == generate("añ\nb")[:2]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["a" * 300], "context of 256"),
        ([""], "empty"),
        (["a", "--temperature=-1"], "temperature"),
        (["a", "--temperature=hot"], "--temperature"),
        (["a", "--draft-tokens=many"], "draft_tokens"),
        (["a", "--logit-bias=7"], "ID=NUMBER"),
        (["a", "--raw", "--system=S"], "--system"),
        (["a", "--memory=1K"], "memory limit"),
        (["a", "--colour"], "--colour"),
        (["a", "-m", "/no/such\x1b[2J\nfolder"], "neither a folder nor"),
        (["a", "--draft", "/no/such/drafter"], "neither a folder nor"),
    ],
)
def test_bad_input_is_one_line(generate, arguments, reason):
    status, out, err = generate(*arguments)
    [line] = err.splitlines()
    assert (status > 0, out, reason in line, line.isprintable()) == (True, "", True, True)


def test_a_models_text_cannot_steer_a_terminal():
    assert escape_controls("a\x1b[2J\r\n\t森\x9b") == "a\\x1b[2J\\r\n\t森\\x9b"


class Hub(BaseHTTPRequestHandler):
    """Serves one folder as any model of the owner `mirror`, and gives no reason for a 404."""

    def do_HEAD(self):
        path = self.server.folder / self.path.rpartition("/")[2]
        data = b""
        if not self.path.startswith("/mirror/"):
            self.send_response(401)
            self.send_header(
                "X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound"
            )
        elif path.is_file():
            data = path.read_bytes()
            self.send_response(200)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
        else:
            self.send_response(404)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = tmp_path / "served"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def no_hub():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{deaf.getsockname()[1]}"


@pytest.mark.parametrize(
    ("endpoint", "model", "reason"),
    [("hub", "a/gated", "is gated"), ("hub", "a/b", "no such model"), ("no_hub", "a/b", "reach")],
)
def test_a_model_that_cannot_be_had(request, tmp_path, endpoint, model, reason):
    endpoint = request.getfixturevalue(endpoint)
    done = forerun("Hi", "-m", model, HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path))
    [line] = done.stderr.splitlines()
    assert (done.returncode, reason in line) == (1, True)


def test_models_are_downloaded_whole_and_then_work_offline(tmp_path, hub, no_hub):
    served, home = make_checkpoint(tmp_path / "served", shard="80KB"), str(tmp_path / "home")
    expected = LLM(served).generate("Hi", SamplingParams(max_tokens=5, logit_bias={64: 3}))
    options = ["Hi", "--max-tokens=5", "--logit-bias=64=3", "--json", "-m"]
    first = forerun(*options, "mirror/a", "--draft=mirror/b", HF_ENDPOINT=hub, HF_HOME=home)
    # What came as a drafter has its chat template too.
    second = forerun(*options, "mirror/b", HF_ENDPOINT=no_hub, HF_HOME=home)
    for done in (first, second):
        assert json.loads(done.stdout)["token_ids"] == expected.token_ids


def test_torch_is_not_imported(tiny):
    done = forerun("Hi", "-m", tiny, "--max-tokens=2", PYTHONPROFILEIMPORTTIME="1")
    assert ("forerun.runtime.runtime" in done.stderr, " torch" in done.stderr) == (True, False)


def start(*arguments):
    return subprocess.Popen(
        [*COMMAND, "Count.", "-m", SMALL, "--ignore-eos", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        **INTERRUPTIBLE,
    )


@pytest.mark.parametrize("number", sorted({signal.SIGINT, STOP}))
def test_an_interrupt_while_packing_leaves_no_cache(cache, number):
    process = start("--precision=bf16")
    assert b"packing" in process.stderr.readline()
    interrupt(process, number)
    assert process.communicate(timeout=20) == (b"", b"")
    assert process.returncode == 128 + number
    assert list(cache.glob("*.packed*")) == []


@pytest.mark.parametrize("how", ["interrupt", "closed pipe"])
def test_stopping_a_stream_is_quiet(how):
    process = start()
    assert process.stdout.read(1)
    if how == "interrupt":
        interrupt(process, signal.SIGINT)
    else:
        process.stdout.close()
    assert process.wait(timeout=20) != 0
    assert [line for line in process.stderr if b"packing" not in line] == []


@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16"])
def test_a_schema_is_given_inline_or_in_a_file(generate, tmp_path, encoding):
    schema = json.dumps({"enum": [[1], [2]]}, indent=1).replace("\n", "\r\n")
    if encoding:
        (tmp_path / "schema.json").write_text(schema, encoding)
    status, out, _ = generate(
        "Hi", "--max-tokens=99", "--json-schema", tmp_path / "schema.json" if encoding else schema
    )
    assert (status, json.loads(out) in ([1], [2])) == (0, True)


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ("{", "not valid JSON"),
        ("[{}]", "a JSON object"),
        ("none.json", "cannot read"),
        ('{"type": "no"}', "cannot be enforced"),
    ],
)
def test_a_bad_schema_is_refused(generate, schema, said):
    status, _, err = generate("Hi", "--json-schema", schema)
    assert (status, said in err) == (2, True)


def test_the_thinking_switch_reaches_the_template(generate, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "thinker")
    (folder / "chat_template.jinja").write_text(
        TEMPLATE + "{{ 'ab' if enable_thinking else 'c' }}", "utf-8"
    )
    on, off = (
        json.loads(generate("Hi", "--json", "-m", folder, flag)[1])
        for flag in ("--thinking", "--no-thinking")
    )
    assert on["stats"]["prompt_tokens"] - off["stats"]["prompt_tokens"] == 1


@pytest.mark.parametrize("raw", [[], ["--raw"]])
def test_piped_text_goes_before_the_question(tiny, generate, monkeypatch, raw):
    expected = generate("The word is PELICAN.\n\nWhich?", *raw)[1]
    reading, writing = os.pipe()
    os.write(writing, b"The word is PELICAN.\r\n")
    os.close(writing)
    with open(reading) as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert generate("Which?", *raw)[:2] == (0, expected)
        assert generate("Which?", *raw)[1] != expected


def test_a_pipe_that_stays_silent_is_left_out_with_a_notice(generate, monkeypatch):
    expected = generate("Hi")[1]
    monkeypatch.setattr("forerun.cli.generate._PIPE_SECONDS", 0)
    reading, writing = os.pipe()
    with open(reading) as piped, open(writing, "w"):
        monkeypatch.setattr(sys, "stdin", piped)
        status, out, err = generate("Hi")
    assert (status, out, "standard input has been silent" in err) == (0, expected, True)


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["--max-tokens=6", "--json-schema", '{"const": "a long answer"}'], 1, "JSON is cut off"),
        (["--context=28", "--json-schema", '{"const": "a long answer"}'], 1, "raise --context"),
        (["--context=28", "--ignore-eos"], 0, "the context of 28 tokens is full"),
        (
            ["--json-schema", '{"type": "array", "uniqueItems": true, "maxItems": 0}'],
            0,
            "uniqueItems",
        ),
    ],
)
def test_an_answer_that_falls_short_says_so(generate, flags, status, said):
    found, _, err = generate("Hi", *flags)
    assert (found, said in err) == (status, True)


def test_a_terminal_shows_bars_for_loading_and_for_the_prompt(roomy, generate, monkeypatch):
    arguments = "word " * 60, "-m", str(roomy)
    _, expected, err = generate(*arguments)
    assert "reading" not in err
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    _, out, err = generate(*arguments)
    assert out == expected
    assert re.search(r"loading \S*roomy.*reading 3\d\d tokens .* 20%.*:--", err, re.DOTALL)
