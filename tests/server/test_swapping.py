"""Changing the drafter of a running server, and noticing one that has fallen behind."""

import dataclasses
import itertools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from checkpoints import make_checkpoint
from forerun import LLM, ForerunError
from forerun.cli.app import run
from forerun.runtime.model import Model
from forerun.runtime.provenance import Provenance, tokenizer_fingerprint, weights_fingerprint
from forerun.speculation.policy.acceptance_monitor import AcceptanceMonitor
from forerun.weights.checkpoint import RECORD
from heads import make_head
from serving import ADMIN, CHAT, ROUTE, put, serving, state, user
from waiting import until


def recorded(drafter, target, **changes):
    model = Model.open(target)
    prints = weights_fingerprint(model.checkpoint), tokenizer_fingerprint(model)
    record = dataclasses.replace(Provenance("head", "a/model", *prints, 0.6), **changes)
    (drafter / RECORD).write_text(record.to_json())
    return drafter


def test_ten_swaps_under_eight_streams(roomy, tiny_sibling, tmp_path):
    # 19 MB each when packed, so that one which stayed in memory would show.
    wide = {"intermediate_size": 170_000}
    heads = [
        str(make_head(tmp_path / name, taps=taps, layer=wide))
        for name, taps in (("one", (0, 1, 1)), ("other", (1, 1, 1)))
    ]
    drafts = [heads[1], "none", ["lookup", heads[0]], str(tiny_sibling), "self"]
    drafts += [[heads[0], heads[1]], "auto", heads[1], "lookup", heads[0]]
    with serving(roomy, "--draft", heads[0], "--draft-tokens", 1, "--admin-key", "root") as server:

        def answer(client):
            options = {"max_tokens": 60, "ignore_eos": True, "temperature": client % 2, "seed": 1}
            chunks = server.chat(f"Client {client}", stream=True, **options)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        def keep_asking(client):
            texts = []
            while not done.is_set():
                texts.append(answer(client))
            return texts

        def resident():
            server.await_idle()
            return psutil.Process(server.process.pid).memory_info().rss

        done = threading.Event()
        with ThreadPoolExecutor(8) as clients:
            expected = list(clients.map(answer, range(8)))
            assert put(server, heads[0])[0] == 200  # the first pays for imports
            assert list(clients.map(answer, range(8))) == expected
            level, streams = resident(), clients.map(keep_asking, range(8))
            try:
                for draft in drafts:
                    until(lambda: server.metric("requests_running") >= 4)
                    status, now = put(server, draft)
                    assert (status, now["draft"]) == (
                        200,
                        [draft] if isinstance(draft, str) else draft,
                    )
                    if now["drafters"]:
                        until(lambda: state(server)["drafters"][-1]["checks"] > 8)
            finally:
                done.set()
            assert [set(texts) for texts in streams] == [{text} for text in expected]
        assert server.metric("requests_total") == server.metric("requests_total", outcome="length")
        assert state(server)["swaps"] == 11
        assert resident() < level + (15 << 20)


def test_a_failed_load_leaves_the_old_drafter_serving(tiny, tiny_sibling, tmp_path):
    misfit = make_head(tmp_path / "misfit", layer={"hidden_size": 32})
    torn = make_head(tmp_path / "torn")
    (torn / "model.safetensors").write_bytes(b"torn")
    flags = ("--draft", tiny_sibling, "--draft-tokens", 2, "--admin-key", "root")
    with serving(tiny, *flags, key="client") as server:
        for draft, reason in (
            (str(misfit), "does not fit"),
            ([str(tiny_sibling), str(torn)], "damaged"),
            (str(tmp_path / "absent"), "neither a folder"),
            ("a\0b", "neither a folder"),
            (["none", "lookup"], "both none"),
            ([], "at least 1"),
            (7, "list"),
            (None, "required"),
        ):
            status, reply = put(server, draft)
            assert (status, reply["error"]["param"]) == (400, "draft")
            assert reason in reply["error"]["message"]
        server.chat(max_tokens=30, ignore_eos=True, seed=0)
        now = state(server)
        assert (now["draft"], now["swaps"], now["loading"]) == ([str(tiny_sibling)], 0, None)
        assert 0.2 < now["drafters"][0]["acceptance"] <= 1

        for method in ("GET", "PUT"):  # with the clients' key
            assert server.fetch(ROUTE, {"draft": "none"}, method=method).status == 401
        assert server.fetch(CHAT, {"messages": user("Hi")}, ADMIN).status == 401


def test_a_drafter_for_which_the_memory_limit_has_no_room(tiny, tiny_sibling):
    with serving(tiny, "--draft", "none", "--memory", "300KB", "--admin-key", "root") as server:
        status, reply = put(server, str(tiny_sibling))
        assert (status, "--memory" in reply["error"]["message"]) == (507, True)
        assert put(server, "lookup")[0] == 200


def test_there_is_no_admin_route_without_a_key_of_its_own(tiny, capsys):
    with serving(tiny) as server:
        assert put(server, "none")[0] == server.fetch(ROUTE).status == 404
    assert run(["serve", "--api-key", "same", "--admin-key", "same"]) == 2
    assert "must differ" in capsys.readouterr().err


def test_the_server_warns_once_when_acceptance_falls(tiny, tiny_sibling, tmp_path):
    fit = recorded(shutil.copytree(tiny_sibling, tmp_path / "fit"), tiny)
    unfit = recorded(make_head(tmp_path / "unfit"), tiny)
    with serving(tiny, "--draft", fit, "--draft-tokens", 1, "--admin-key", "root") as server:
        for name, degraded in (("fit", 0), ("unfit", 1)):
            for seed in range(2):
                server.chat(max_tokens=200, ignore_eos=True, seed=seed)
            assert server.metric("drafter_degraded", drafter=name) == degraded
            assert server.metric("drafter_trained_acceptance_ratio", drafter=name) == 0.6
            assert (server.metric("drafter_acceptance_ratio", drafter=name) < 0.3) == degraded
            assert server.log.count("against 60% when it was trained") == degraded
            put(server, str(unfit))
        assert "other weights" not in server.log


def test_a_fallen_drafter_recovers():
    monitor, verdicts = AcceptanceMonitor(0.5), []
    for hit in [False] * 150 + [True, False] * 300:
        monitor.note(hit)
        verdicts.append(monitor.degraded)
    assert [now for then, now in itertools.pairwise(verdicts) if then != now] == [
        True,
        False,
    ]
    assert verdicts.index(True) == 99


def test_another_revision_runs_with_a_warning(tiny, tiny_sibling, tmp_path, caplog):
    head = recorded(make_head(tmp_path / "head"), tiny)
    LLM(shutil.copytree(tiny, tmp_path / "copy"), draft=head, precision="q4")
    assert not caplog.messages
    assert LLM(tiny_sibling, draft=head).generate("Hi").text
    [warning] = caplog.messages
    assert "trained for other weights (a/model" in warning


def test_a_head_for_another_tokenizer_is_refused(tiny, tmp_path):
    head, other = recorded(make_head(tmp_path / "head"), tiny), make_checkpoint(tmp_path / "other")
    definition = json.loads((other / "tokenizer.json").read_text("utf-8"))
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(ForerunError, match="another tokenizer"):
        LLM(other, draft=head)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"format_version": 2}, "newer Forerun"),
        ({"format_version": None}, "format_version"),
        ({"acceptance": 7}, "acceptance"),
        ({"target": []}, "target must be"),
    ],
)
def test_a_record_that_cannot_be_read(tiny, tmp_path, changes, reason):
    path = recorded(make_head(tmp_path), tiny) / RECORD
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes))
    with pytest.raises(ForerunError, match=reason):
        LLM(tiny, draft=tmp_path)
