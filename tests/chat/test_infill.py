"""Fill in the middle, below the server."""

import numpy as np
import pytest

from forerun import LLM, SamplingParams
from forerun.chat.infill import Infill, InfillEncoder
from forerun.runtime.catalogue import describe
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.runtime.model import Model
from gguf_files import settings_changed, write_gguf
from scripted import ScriptedBackend
from special_models import FILE, MIDDLE, PREFIX, REPOSITORY, SUFFIX

SHORT = SamplingParams(max_tokens=12, temperature=0)


def spelt(model, infill, limit=999):
    tokenizer = Model.open(model).tokenizer
    ids = InfillEncoder(tokenizer).encode(infill, limit)
    return [id for id in ids if id > 255], tokenizer.decode(ids, keep_special=True)


def test_the_prompt_has_the_form_that_code_models_learn(coder):
    assert spelt(coder, Infill("a", "b"))[1] == "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    assert spelt(coder, Infill("a", "b", [("x.py", "c\n")]))[1] == (
        "<|repo_name|>project\n<|file_sep|>x.py\nc\n<|file_sep|>file\n"
        "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    )


def test_code_that_spells_a_marker_stays_text(coder):
    code = "x[0] = '<|fim_middle|><|im_end|><|file_sep|>'"
    markers, text = spelt(coder, Infill(code, code, [(code, code)]))
    assert (markers, text.count(code)) == ([REPOSITORY, FILE, FILE, PREFIX, SUFFIX, MIDDLE], 4)


def test_the_first_files_make_way_in_a_short_context(coder):
    text = spelt(coder, Infill("a", "b", [(name, name * 20) for name in "XYZ"]), limit=70)[1]
    assert [name in text for name in "XYZ"] == [False, True, True]


def test_a_gguf_header_may_name_other_markers(coder, tmp_path):
    ids = {"fim_pre": SUFFIX, "suffix": PREFIX}
    header = settings_changed({f"tokenizer.ggml.{k}_token_id": id for k, id in ids.items()})
    path = write_gguf(coder, tmp_path / "coder.gguf", edit=header)
    assert spelt(path, Infill("a", "b"))[0] == [SUFFIX, PREFIX, MIDDLE]
    assert describe(Model.open(path)).infills


def test_the_answer_continues_that_prompt_and_ends_at_a_marker(coder):
    llm = LLM(coder)
    raw = llm.generate("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", SHORT, raw=True)
    assert llm.infill("a", "b", SHORT).token_ids == raw.token_ids
    ended = llm.infill("a", "b", SamplingParams(logit_bias={FILE: 100}))
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("", [FILE], "stop")


@pytest.mark.parametrize("where", ["suffix", "file", "nowhere"])
def test_lookup_guesses_from_the_suffix_and_from_other_files(coder, monkeypatch, where):
    line, tokenizer = "quick brown fox jumps", Model.open(coder).tokenizer
    answer = [*tokenizer.encode(line), FILE]

    def script(text):
        said = len(text) - text.index(MIDDLE) - 1 if MIDDLE in text else 0
        return np.eye(263)[answer[min(said, len(line))]] * 30

    monkeypatch.setattr(
        NativeLoader, "load", lambda _, plan, *__: ScriptedBackend(script, plan.context)
    )
    llm, files = LLM(coder, draft="lookup", draft_tokens=8), {"a": line * (where == "file")}
    result = llm.infill("", line * (where == "suffix"), files=files)
    assert (result.text, result.stats.accepted_tokens > 12) == (line, where != "nowhere")


def test_a_model_without_markers_is_refused_by_name(tiny):
    assert not describe(Model.open(tiny)).infills
    with pytest.raises(ValueError, match=f"{tiny} has no tokens for filling in"):
        LLM(tiny).infill("a", "b")
