"""`--explain`, `check` and `bench`."""

import json
import re
import shutil
from collections import Counter
from html.parser import HTMLParser

import pytest

from forerun import SamplingParams, Stats
from forerun.bench import comparison
from forerun.bench.comparison import Pair, summarise
from forerun.bench.forecast import chain_seconds
from forerun.bench.replay import Agreement, Recording, agreement, replay
from forerun.bench.report import write_report
from forerun.cli import bench as bench_command
from forerun.cli.app import run
from forerun.cli.check import verdict
from forerun.cli.explain import Explanation
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.speculation.verifiers import VERIFIERS
from loaded import Loaded
from scripted import Scripted, reciting, tokenizer_of
from serving import serving
from systems import not_on_windows

NASTY = "</script><b>$x$ [red]\x1b[2J"


@pytest.fixture
def command(tiny, tmp_path, capsys):
    prompts = tmp_path / "prompts.jsonl"
    records = [("a", "One"), ("a", "Two"), (NASTY, "Three")]
    prompts.write_text("\n".join(json.dumps({"category": c, "prompt": p}) for c, p in records))

    def call(name, *arguments):
        common = ["-m", tiny, "--prompts", prompts, "--max-tokens=21", "--ignore-eos"]
        return run([name, *map(str, [*common, *arguments])]), *capsys.readouterr()

    return call


@pytest.mark.parametrize("terminal", [False, True])
def test_explain_marks_guesses_and_refusals(capsys, monkeypatch, terminal):
    words = tokenizer_of(["?", "a", " b", " c", " d", " e", " X", " Y\x1b"])
    model = Scripted(reciting([1, 2, 3, 4, 5], 8), reciting([1, 2, 6, 7, 5], 8), 3, tokenizer=words)
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    monkeypatch.delenv("NO_COLOR", raising=False)
    explanation = Explanation()
    for chunk in model.chunks(max_tokens=4):
        explanation.show(chunk)
    explanation.finish()
    out, err = capsys.readouterr()
    if terminal:
        assert out == "a\x1b[32m b\x1b[0m\x1b[31m\x1b[2m\x1b[9m X\x1b[0m c d\n"
    else:
        assert out == "a[1| b]{- X-} c d\n"
        assert err == "tokens from: target 3, [1|model] 1; {-refused-}\n"


def test_explain_as_json(tiny, capsys):
    options = ["--draft", str(tiny), "--draft-tokens=2", "--max-tokens=4", "--explain", "--json"]
    assert run(["generate", "Hi", "-m", str(tiny), *options]) == 0
    origins = [token["origin"] for token in json.loads(capsys.readouterr().out)["explain"]]
    assert origins == ["target", tiny.name, tiny.name, "target"]


def test_bench_with_a_perfect_draft(tiny, command):
    status, out, _ = command("bench", "--draft", tiny, "--draft-tokens=4", "--json", "--repeats=2")
    results = json.loads(out)
    assert (status, results["format_version"], results["complete"]) == (0, 1, True)
    assert [(row["category"], row["prompts"]) for row in results["categories"]] == [
        ("a", 4),
        (NASTY, 2),
    ]
    overall = results["overall"]
    assert (overall["tokens_per_pass"], overall["acceptance_by_position"]) == (5, [1] * 4)
    assert overall["identical"]
    assert all(one["plain"]["drafted_tokens"] == 0 for one in results["runs"])


def test_the_summarys_arithmetic():
    def pair(tokens, off, on, passes):
        def stats(seconds, passes):
            fields = {"completion_tokens": tokens, "target_passes": passes, "prefill_seconds": off}
            return Stats(prompt_tokens=9, decode_seconds=seconds, **fields)

        drafted, accepted = Counter({0: 4, 1: 2}), Counter({0: 3})
        return Pair("a", "", stats(off, tokens), stats(on, passes), tokens > 1, drafted, accepted)

    row = summarise([pair(11, 10, 5, 5), pair(31, 30, 10, 7), pair(1, 0, 0, 1)], 3)["overall"]
    assert (row["plain_tokens_per_second"], row["speedup"]) == (1, pytest.approx(40 / 15))
    assert (row["lowest_speedup"], row["highest_speedup"], row["tokens_per_pass"]) == (2, 3, 4)
    assert (row["acceptance_by_position"], row["identical"]) == ([0.75, 0], False)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = Counter(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, text):
        self.texts.append(text)


def test_the_table_and_report_keep_users_text_as_text(command, tmp_path):
    _, out, _ = command("bench", "--report", tmp_path / "report.html")
    assert "</script><b>$x$ [red]\\x1b[2J" in out
    page = Page(tmp_path / "report.html")
    assert (page.tags["svg"], page.tags["script"], page.tags["b"]) == (4, 1, 0)
    assert "</script><b>$x$ [red]\\x1b[2J" in page.texts
    assert json.loads("".join(page.texts[-3:]))["categories"][1]["category"] == NASTY
    assert all(link.startswith("#") for link in page.links)


@pytest.mark.parametrize("flags", [["bench"], ["bench", "--concurrency=1"], ["check"]])
@not_on_windows  # as such a name
def test_no_name_puts_a_control_character_in_a_report(command, tiny, tmp_path, flags):
    model = shutil.copytree(tiny, tmp_path / "m\x1b[2J\x07\x9b\u202e")
    report = tmp_path / "report.html"
    if flags[0] == "bench":
        flags = [*flags, "--limit=2", "--report", report]
    status, out, err = command(*flags, "-m", model, "--draft", model, "--stop=\x1b\x7f")
    assert status == 0
    for text in (out + err, *(page.read_text("utf-8") for page in tmp_path.glob("*.html"))):
        assert "m\\x1b[2J\\x07\\x9b\\u202e" in text
        assert text.replace("\n", "").isprintable()


def test_an_interrupted_bench_keeps_what_it_measured(command, tmp_path, monkeypatch):
    def interrupted(*arguments):
        yield next(comparison.measure(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(bench_command, "measure", interrupted)
    status, out, err = command("bench", "--json", "--report", tmp_path / "report.html")
    results = json.loads(out)
    assert (status, results["complete"], len(results["runs"])) == (130, False, 1)
    assert "stopped after 1 of 3" in err
    assert "Unfinished: 1 of 3 runs." in Page(tmp_path / "report.html").texts


def test_bench_notices_a_changed_text(command, tiny, monkeypatch):
    def credulous(nodes, result):
        return lambda row: next(iter(nodes[row][0].children[nodes[row][1]]), 5)

    monkeypatch.setitem(VERIFIERS, "coupled", credulous)
    status, out, err = command("bench", "--draft", tiny, "--draft-tokens=2")
    assert (status, "NO" in out, "changed a text" in err) == (1, True, True)
    pytest.importorskip("torch")
    on_pytorch = ["--backend=torch", "--device=cpu"]
    status, out, err = command("bench", "--draft", tiny, "--draft-tokens=2", *on_pytorch)
    assert (status, "NO" in out, "which is expected" in err) == (0, True, True)


def test_bench_runs_when_memory_holds_only_one_request(command):
    status, out, _ = command(
        "bench", "--context=128", "--max-tokens=100", "--memory=250KB", "--json"
    )
    assert (status, json.loads(out)["overall"]["identical"]) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["bench", "--context=23"], r"prompts.jsonl, line 3: the prompt has 24 tokens"),
        (["bench", "--report=/no/such/folder/r.html"], "cannot write the report"),
        (["bench", "--limit=0"], "limit"),
        (["check", "--draft=none"], "nothing to check"),
        (["check", "--draft=/no/such/drafter"], "not compatible: .*neither a folder"),
    ],
)
def test_refusals(command, arguments, reason):
    status, out, err = command(*arguments)
    assert (status > 0, out, len(err.splitlines())) == (True, "", 1)
    assert re.search(reason, err)


def test_check_ranks_drafters_and_names_those_that_do_not_fit(
    command, tiny, tiny_sibling, speakers
):
    pytest.importorskip("torch")  # the ranks are those of its random weights
    misfit = str(speakers["words"])
    drafts = [f"--draft={name}" for name in (tiny, misfit, tiny_sibling, "lookup", "self")]
    status, out, _ = command("check", *drafts, "--json")
    results = json.loads(out)
    acceptance = {one["draft"]: one["acceptance"] for one in results["drafters"]}
    assert acceptance[tiny.name] == 1 > acceptance[tiny_sibling.name] > acceptance["lookup"]
    assert 1 > acceptance["self"] > 0.5
    speedups = [one["speedup"] for one in results["drafters"]]
    assert speedups == sorted(speedups, reverse=True)
    assert (status, list(results["incompatible"])) == (1, [misfit])
    assert re.search(r"GB/s.*compute-bound.*K=auto.*Speculation", command("check")[1], re.S)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_replay_makes_the_passes_that_a_real_run_makes(tiny, tiny_sibling, temperature):
    llm = Loaded(tiny, draft=tiny_sibling, draft_tokens=3)
    params = SamplingParams(max_tokens=60, temperature=temperature, seed=1, logprobs=4)
    real = llm.generate("Hello", params)
    recording = Recording(PromptEntry("Hello", "", ""), params, real)
    [played] = replay(llm.runtime, llm.runtime.drafters.specs, [recording], lambda rows, kv: 100, 3)
    assert (played.target_passes, played.accepted_tokens) == (
        real.stats.target_passes,
        real.stats.accepted_tokens,
    )
    assert round(played.decode_seconds / 100) == real.stats.target_passes - 1
    hits = agreement(llm.runtime, *llm.runtime.drafters.specs, recording)
    assert chain_seconds(hits, 3, 0, lambda rows, kv: 1) == real.stats.target_passes - 1


def test_a_chains_predicted_time():
    answer = Agreement(
        [True, True, True, False, False, True], [], Stats(prompt_tokens=0, completion_tokens=7)
    )
    assert chain_seconds(answer, 2, 0.5, lambda rows, kv: rows) == 4 * 3.5


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "pays here.*2.0 times.*compute-bound at 4"),
        ({"speedup": 1.0, "step_seconds": 0.1}, "does not pay.*costs 100% of a pass.*pauses"),
        ({"speedup": 1.0, "acceptance": 0.1}, "does not pay.*only 10%"),
    ],
)
def test_the_verdict(changes, words):
    drafter = {"draft": "d", "speedup": 2.0, "step_seconds": 0.005, "acceptance": 0.8} | changes
    results = {"pass_seconds": {"1": 0.1}, "compute_bound_from_rows": 4, "draft_tokens": "auto"}
    assert re.search(words, verdict(results | {"drafters": [drafter]}))


def test_bench_under_load(command, tmp_path):
    report = tmp_path / "load.html"
    status, out, _ = command(
        "bench", "--concurrency=1,4", "--limit=2", "--json", "--report", report
    )
    results = json.loads(out)
    assert (status, results["complete"]) == (0, True)
    assert [(level["clients"], level["requests"]) for level in results["levels"]] == [
        (1, 2),
        (4, 4),
    ]
    for level in results["levels"]:
        off, on = level["sides"]
        assert level["identical"]
        assert off["completion_tokens"] == on["completion_tokens"] == 21 * level["requests"]
        assert off["cached_tokens"] == on["cached_tokens"] < off["prompt_tokens"] / 2
        assert on["ratio"] == pytest.approx(off["seconds"] / on["seconds"])
    assert report.read_text("utf-8").count("<svg") == 2


def test_bench_against_servers(command, tiny):
    with serving(tiny, key="sesame") as server:
        against = ["--against", server.url, "--against", f"{server.url}/v1/"]
        status, out, _ = command("bench", *against, "--concurrency=3", "--api-key=sesame", "--json")
        [level] = json.loads(out)["levels"]
        assert (status, level["identical"]) == (0, True)
        assert [side["completion_tokens"] for side in level["sides"]] == [8 * 21] * 2
        assert server.metric("generation_tokens_total") == 16 * 21
        assert "Tokens/s" in command("bench", *against[:2], "--api-key=sesame")[1]
        status, _, err = command("bench", *against)
        assert (status, "401" in err) == (1, True)
    status, _, err = command("bench", *against)
    assert (status, "is it running?" in err) == (1, True)


@pytest.mark.parametrize("flag", ["--concurrency=0", "--concurrency=two", "--against=file:///x"])
def test_bench_refuses_a_bad_load(command, flag):
    status, _, err = command("bench", flag)
    assert status == 2
    assert flag.partition("=")[0] in err


@pytest.mark.parametrize(
    ("speedup", "said", "is_green"),
    [
        (1.8, "1.80 times as fast as", True),
        (0.98, "about as fast (0.98 times)", False),
        (0.8, "20% slower", False),
    ],
)
def test_the_report_opens_with_its_verdict(command, tmp_path, speedup, said, is_green):
    results = json.loads(command("bench", "--json", "--limit=1")[1])
    for row in (*results["categories"], results["overall"]):
        row["speedup"] = speedup
    write_report(results, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert said in page.partition("<h1>")[2].partition("</h1>")[0]
    assert ("#1f7a5c" in page, "guesses accepted, %" in page) == (is_green, True)


@pytest.mark.parametrize("flags", [[], ["--concurrency=2"]])
def test_a_report_has_one_number_to_a_cell_and_claims_no_drafter_that_it_lacks(
    command, tmp_path, flags
):
    report = tmp_path / "report.html"
    for draft in ("lookup", "none"):
        status, out, _ = command("bench", "--draft", draft, "--limit=2", "--report", report, *flags)
        shown = out + report.read_text("utf-8").partition('<script type="application/json"')[0]
        assert (status, bool(re.search("peculation|peed-up", shown))) == (0, draft != "none")
        cells = re.findall(r"<td>([\d.][^<]*)</td>", shown)
        assert cells
        assert all(re.fullmatch(r"[\d.]+", cell) for cell in cells)
