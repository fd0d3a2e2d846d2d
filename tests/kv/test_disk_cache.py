"""The prefix cache on disk. A new `LLM` has nothing in memory, as a new process has not."""

import contextlib
import errno
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import assert_idle, edit_json, make_checkpoint, random_tokens
from families import ALL_FAMILIES
from forerun import LLM, ForerunError, SamplingParams, _native
from forerun.cli.app import run
from forerun.kv.disk import disk_prefixes, entries, file_index
from forerun.kv.disk.disk_store import prefix_folder
from forerun.speculation import draft
from heads import make_head
from loaded import Loaded
from systems import WINDOWS, is_private

pytestmark = pytest.mark.usefixtures("cache")

OPTIONS = {"max_tokens": 12, "temperature": 1, "seed": 3, "logprobs": 2, "ignore_eos": True}
SEEDED = SamplingParams(**OPTIONS)
LONG = random_tokens(1100)
TEXT = "".join(random.Random(0).choices("abc def", k=1100))


@pytest.fixture
def short_counts(monkeypatch):
    """The families' checkpoints have short contexts."""
    monkeypatch.setattr(draft, "_MIN_STORED_TOKENS", 40)


def ask(model, prompt=LONG, params=SEEDED, disk_cache="auto", **options):
    with LLM(model, disk_cache=disk_cache, **{"draft": "none"} | options) as llm:
        return llm.generate(prompt, params)


def cached(*arguments, **options):
    return ask(*arguments, **options).stats.cached_tokens


def stored():
    return sorted(path for path in prefix_folder().glob("*") if path.name != "index.sqlite")


def command(model, *flags, text=TEXT):
    generate = [sys.executable, "-m", "forerun", "generate", text, "--raw", "--json", "-m", model]
    return list(map(str, [*generate, "--max-tokens=4", "--threads=1", *flags]))


@pytest.mark.usefixtures("short_counts")
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_hit_changes_no_bit(checkpoint_of, family):
    model, prompt = checkpoint_of(family), LONG[:100]
    first, again = ask(model, prompt), ask(model, prompt, draft="self", draft_tokens=3)
    assert (first.stats.cached_tokens, again.stats.cached_tokens) == (0, 96)
    assert again.logprobs == first.logprobs
    fork = [*prompt[:70], 256, 256]
    answer = ask(model, fork)
    assert (answer.stats.cached_tokens, answer.logprobs) == (
        64,
        ask(model, fork, disk_cache="off").logprobs,
    )


@pytest.mark.usefixtures("short_counts")
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gpt_oss"])
def test_any_texts_damage_and_caps_give_the_plain_answers(checkpoint_of, family, monkeypatch):
    model = checkpoint_of(family)
    plain = LLM(model, draft="none")
    monkeypatch.setattr(disk_prefixes, "_MAX_READ_BYTES", 1)
    prompts = st.tuples(st.integers(1, 200), st.integers(0, 2)).map(
        lambda pair: LONG[: pair[0]] + random_tokens(20, pair[1])
    )

    # The damage comes from a plain seed: Hypothesis's own draws must not depend on what is stored.
    @settings(max_examples=15)
    @given(st.lists(prompts, min_size=1, max_size=4), st.integers(), st.sampled_from([None, 0]))
    def compare(batch, seed, in_memory):
        rng = random.Random(seed)
        for path in stored():
            if rng.random() < 0.1:
                path.write_bytes(b"\xff" * path.stat().st_size)
        cap = rng.choice(["auto", "150KB"])
        llm = Loaded(model, draft=model, draft_tokens=2, disk_cache=cap, prefix_cache=in_memory)
        answers = llm.generate(batch, SEEDED)
        llm.runtime.finish_writing()
        assert [one.logprobs for one in answers] == [
            one.logprobs for one in plain.generate(batch, SEEDED)
        ]
        assert_idle(llm.engine)

    compare()


def test_a_state_is_kept_where_conversations_part(tmp_path):
    config = ALL_FAMILIES["qwen3_5_text"] | {"max_position_embeddings": 4096}
    model = make_checkpoint(tmp_path / "model", "qwen3_5_text", **config)
    opening = random_tokens(1500)
    found = [cached(model, opening + random_tokens(200, seed)) for seed in (1, 2, 3)]
    assert found == [0, 1024, 1472]


def test_the_command_finds_another_processs_prompt_and_says_once_where(roomy):
    runs = [
        subprocess.run(
            command(roomy, text=text),
            env=os.environ | {"PYTHONHASHSEED": str(seed)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        for seed, text in enumerate([TEXT, TEXT + "g" * 100])
    ]
    notice = f"long prompts are kept in {prefix_folder()}, up to "
    assert [one.stderr.count(notice) for one in runs] == [1, 0]
    assert "--disk-cache off" in runs[0].stderr
    assert '"cached_tokens": 1088' in runs[1].stdout
    assert all(map(is_private, [prefix_folder(), *prefix_folder().iterdir()]))


def test_what_is_not_written(roomy):
    LLM(roomy).generate(LONG, SEEDED)
    ask(roomy, LONG[:1023])
    ask(roomy, params=SamplingParams(**OPTIONS, cache_prompt=False), draft=roomy, draft_tokens=2)
    assert run(["generate", TEXT, "-m", str(roomy), "--max-tokens=2", "--disk-cache=off"]) == 0
    assert not prefix_folder().exists()
    ask(roomy, LONG[:1024])
    assert cached(roomy, params=SamplingParams(**OPTIONS, cache_prompt=False)) == 0
    assert cached(roomy, LONG[:100]) == 96


def test_scopes_hold_and_no_salt_is_stored(roomy):
    salts = [None, "None", "a secret salt"]
    each = [SamplingParams(**OPTIONS, cache_salt=salt) for salt in salts]
    assert [cached(roomy, params=one) for one in each * 2] == [0] * 3 + [1088] * 3
    assert not any(b"secret" in path.read_bytes() for path in prefix_folder().iterdir())


def test_whatever_changes_the_bits_is_a_miss(roomy, tmp_path, monkeypatch):
    model = shutil.copytree(roomy, tmp_path / "model")
    ask(roomy)
    assert cached(model, context=2048, threads=1) == 1088
    assert cached(model, precision="q4") == cached(model, kv_precision="q8") == 0
    edit_json(model / "config.json", rms_norm_eps=1e-3)
    assert cached(model) == 0
    other = make_checkpoint(tmp_path / "other", noise=0.01, max_position_embeddings=8192)
    assert cached(other) == 0
    for kernels in _native.supported_kernels()[1:][-1:]:
        monkeypatch.setenv("FORERUN_KERNELS", kernels)
        assert cached(roomy) == 0


@pytest.mark.usefixtures("short_counts")
def test_long_rope_is_another_model(checkpoint_of):
    model = checkpoint_of("phi3")
    assert [cached(model, LONG[:100], context=size) for size in (128, 256, 120)] == [0, 0, 96]


def flipped(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, _: flipped(data),
        lambda data, _: data[:-1],
        lambda data, _: b"",
        lambda data, _: data[:8] + b"\2" + data[9:],
        lambda _, other: other,
    ],
    ids=["flipped", "truncated", "empty", "newer", "another page's"],
)
def test_a_bad_file_is_a_miss_and_is_written_again(roomy, damage):
    expected = ask(roomy).logprobs
    path, other, *_ = stored()
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    answer = ask(roomy)
    assert answer.stats.cached_tokens < 1088
    assert answer.logprobs == expected
    assert cached(roomy) == 1088


@pytest.mark.parametrize("content", [b"", b"no database" * 500])
def test_a_bad_index_is_begun_anew_and_leaves_no_stray_file(roomy, content):
    ask(roomy, random_tokens(1100, 1))
    count = len(stored())
    (prefix_folder() / "index.sqlite").write_bytes(content)
    assert (cached(roomy), cached(roomy), len(stored())) == (0, 1088, count)


def test_an_opening_is_stored_once_and_a_turn_writes_only_its_own_pages(roomy):
    first = ask(roomy)
    before = {path: path.stat().st_ino for path in stored()}
    ask(roomy, [*LONG, *first.token_ids, *random_tokens(52, 1)])
    assert len(before) == (1100 + 11) // 32
    assert len(stored()) == (1100 + 12 + 52 + 11) // 32
    assert all(path.stat().st_ino == inode for path, inode in before.items())


def test_one_cap_holds_for_all_models_and_the_least_recently_used_goes(roomy):
    ask(roomy)
    cap = int(2.5 * file_index.sizes_by_model(prefix_folder())[str(roomy)])
    for precision in ("q4", "q8", "bf16"):
        ask(roomy, precision=precision, disk_cache=cap)
        assert sum(path.stat().st_size for path in prefix_folder().iterdir()) <= cap
    assert cached(roomy, disk_cache=cap) == 1088
    assert 0 < cached(roomy, precision="q4", disk_cache=cap) < 544


@pytest.mark.parametrize(("free", "said"), [(400 << 30, "10.00 GB"), (8 << 30, "2.00 GB")])
def test_the_default_cap(roomy, monkeypatch, caplog, free, said):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with caplog.at_level("INFO", "forerun"):
        ask(roomy)
    assert f"up to {said}" in caplog.text


@pytest.mark.parametrize("failing", [(Path, "replace"), (sqlite3, "connect")])
def test_a_full_disk_costs_one_notice(roomy, monkeypatch, caplog, failing):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = ask(roomy, disk_cache=False).logprobs
    with monkeypatch.context() as patch:
        patch.setattr(*failing, fail)
        assert ask(roomy).logprobs == expected
    assert (caplog.text.count("No space left"), stored()) == (1, [])
    assert (cached(roomy), cached(roomy)) == (0, 1088)


KILLED = """
import os, pathlib, psutil
from forerun import __main__

def replace(path, target, real=pathlib.Path.replace):
    if "prefixes" in str(path) and len(os.listdir(path.parent)) > 10:
        psutil.Process().kill()
    real(path, target)

pathlib.Path.replace = replace
__main__.main()
"""


def test_a_kill_and_several_processes_lose_nothing(roomy):
    python, _, _, *arguments = command(roomy, "--draft=none")
    quietly = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    killed = subprocess.run([python, "-c", KILLED, *arguments], **quietly)
    assert killed.returncode == (signal.SIGTERM if WINDOWS else -signal.SIGKILL)
    assert any(path.suffix == entries.PARTIAL for path in stored())
    with contextlib.ExitStack() as stack:
        both = [
            stack.enter_context(subprocess.Popen(command(roomy, "--draft=none"), **quietly))
            for _ in range(2)
        ]
        outputs = [process.communicate() for process in both]
    assert len({out.partition(b'"stats"')[0] for out, _ in outputs}) == 1
    assert not any(b"could not" in err or b'"cached_tokens": 0' in out for out, err in outputs)
    assert [path.suffix for path in stored()] == [""] * (1103 // 32)


def rows_read(backend):
    rows, forward = [], backend.forward

    def counting(segments, *others):
        rows.append(sum(segment.rows for segment in segments))
        return forward(segments, *others)

    backend.forward = counting
    return rows


@pytest.mark.parametrize("length", [2, "auto"])
def test_the_draft_model_goes_on_where_it_was(roomy, length):
    prompt, held = random_tokens(4000), []
    for _ in range(2):
        llm = Loaded(roomy, draft=roomy, draft_tokens=length, disk_cache=True)
        [backend] = llm.runtime.drafters.backends().values()
        rows, request = rows_read(backend), llm.runtime.chat.request(prompt, SamplingParams(seed=1))
        with contextlib.closing(llm.driver.run([request])) as chunks:
            next(chunk for chunk in chunks if chunk.origin != "target")
            held.append(backend.kv.length(request.sequence.id))
        llm.runtime.finish_writing()
    assert held[1] >= held[0] > 100
    assert sum(rows) < 80


def test_a_head_finds_the_targets_states(tmp_path):
    model = make_checkpoint(tmp_path / "model", num_hidden_layers=8, max_position_embeddings=2048)
    head, seen = make_head(tmp_path / "head"), []
    for _ in range(2):
        llm = Loaded(model, draft=head, draft_tokens=2, disk_cache=True)
        hidden, request = llm.target.kv.hidden, llm.runtime.chat.request(LONG, SEEDED)
        with contextlib.closing(llm.driver.run([request])) as chunks:
            next(chunks)
            assert hidden.known_from(request.sequence.id, 1100, hidden.taps) == 0
            seen.append(hidden.read([(request.sequence.id, range(1100))], hidden.taps))
        llm.runtime.finish_writing()
    assert request.stats.cached_tokens == 1088
    assert (seen[0] == seen[1]).all()


def test_running_answers_go_on_while_a_prefix_is_loaded(roomy, monkeypatch):
    ask(roomy)
    monkeypatch.setattr(disk_prefixes, "_MAX_READ_BYTES", 1)
    llm = Loaded(roomy, draft="none", disk_cache=True)
    running, loading, cancelled = (
        llm.runtime.chat.request(one, SEEDED) for one in ([1], LONG, LONG)
    )
    for request in (running, loading, cancelled):
        llm.engine.add_request(request)
    while not running.ended:
        llm.engine.step()
    assert 0 < loading.computed < 1088
    llm.engine.abort(cancelled)
    while llm.engine.has_work:
        llm.engine.step()
    assert loading.stats.cached_tokens == 1088
    assert_idle(llm.engine)
    llm.runtime.finish_writing()


def test_the_cache_command_shows_and_clears_it(roomy, capsys):
    ask(roomy)
    assert run(["cache"]) == 0
    assert str(roomy) in capsys.readouterr().out.partition("prompts")[2]
    assert (run(["cache", "clear"]), run(["cache", "clear"])) == (0, 0)
    assert cached(roomy) == 0
    assert run(["cache", "remove", "--all"]) == 0
    assert not prefix_folder().exists()


@pytest.mark.parametrize("option", ["disk_cache", "prefix_cache"])
@pytest.mark.parametrize("size", ["big", -1, 1.5, []])
def test_a_bad_size(tiny, option, size):
    with pytest.raises(ForerunError, match=option):
        LLM(tiny, **{option: size})


def test_requests_that_arrive_together_load_their_common_opening_once(roomy, monkeypatch):
    ask(roomy)
    reads, read = [], entries.read
    monkeypatch.setattr(entries, "read", lambda *given: reads.append(given[1]) or read(*given))
    answers = ask(roomy, [[*LONG, own] for own in range(5)])
    assert min(answer.stats.cached_tokens for answer in answers) >= 1088
    assert len(reads) == 1088 // 32
