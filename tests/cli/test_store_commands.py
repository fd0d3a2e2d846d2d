"""`forerun list` and `forerun rm`."""

import io
import re

import pytest

from checkpoints import edit_json
from forerun import LLM, SamplingParams
from forerun.cli.app import run
from forerun.utils.sizes import format_size
from gguf_files import write_gguf
from special_models import put_in_cache


@pytest.fixture
def command(hub_cache, cache, capsys, monkeypatch):
    def call(*arguments, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        return run(list(map(str, arguments))), "".join(capsys.readouterr())

    return call


def use(model):
    with LLM(model, disk_cache="auto") as llm:
        llm.generate("word " * 300, SamplingParams(max_tokens=1))


def size_of(paths):
    return format_size(sum(path.stat().st_size for path in paths))


def test_the_list_has_all_that_a_model_takes(command, hub_cache, cache, roomy, embedder, tmp_path):
    assert "No models" in command("list")[1]
    root = put_in_cache(hub_cache, "some/chat", roomy)
    put_in_cache(hub_cache, "some/vectors", embedder)
    put_in_cache(hub_cache, "some/half", roomy / "config.json")
    (tmp_path / "config.json").write_text("{}")
    edit_json(tmp_path / "config.json", model_type="vit")
    put_in_cache(hub_cache, "some/images", tmp_path / "config.json")
    use("some/chat")
    out = command("list")[1]
    sizes = size_of(root.glob("blobs/*")), size_of(cache.glob("*.packed"))
    assert re.search(r"some/chat +chat +{} +{} +\d+ KB +1\.\d MB".format(*sizes), out), out
    assert re.search(r"some/half +incomplete.*some/vectors +embedding", out, re.DOTALL)
    assert "images" not in out


@pytest.mark.parametrize(
    ("flags", "typed", "deletes"),
    [([], "", False), ([], "n\n", False), ([], "Y\n", True), (["-y"], "", True)],
)
def test_a_download_goes_only_with_consent(command, hub_cache, cache, roomy, flags, typed, deletes):
    roots = [put_in_cache(hub_cache, name, roomy) for name in ("some/chat", "some/other")]
    use("some/other")
    others = {path for path in cache.rglob("*") if path.suffix != ".lock"}
    use("some/chat")
    status, out = command("rm", "chat", *flags, typed=typed)
    assert (status, "Other programs may use it" in out) == (0, not flags)
    assert [root.exists() for root in roots] == [not deletes, True]
    assert {path for path in cache.rglob("*") if path.suffix != ".lock"} == others


def test_one_gguf_file_of_several_goes_alone(command, hub_cache, roomy, tmp_path):
    files = [write_gguf(roomy, tmp_path / f"model-{tag}.gguf") for tag in ("Q4_0", "Q8_0")]
    root = put_in_cache(hub_cache, "some/model-GGUF", *files)
    use("some/model-GGUF:Q8_0")
    status, out = command("rm", "-y", "some/model-GGUF")
    assert (status, "could be any of" in out) == (2, True)
    assert command("rm", "-y", "some/model-GGUF:q8_0")[0] == 0
    assert [path.name for path in root.glob("blobs/*")] == ["model-Q4_0.gguf"]
    assert "Q8_0" not in command("list")[1]


def test_a_users_own_folder_stays(command, roomy):
    use(roomy)
    assert "local" in command("list")[1]
    assert command("rm", "-y", roomy, "nothing")[0] == 2
    assert command("rm", "-y", roomy)[0] == 0
    assert ((roomy / "model.safetensors").exists(), "No models" in command("list")[1]) == (
        True,
        True,
    )


def test_chat_takes_the_model_as_an_argument(command, tiny, roomy, monkeypatch):
    monkeypatch.setattr("forerun.cli.chat.messages", lambda _: iter(["Hi"]))
    assert "2 tokens" in command("chat", tiny, "--max-tokens=2", "--ignore-eos")[1]
    assert command("chat", tiny, "-m", roomy)[0] == 2
