import pytest

from forerun import LLM
from forerun.cli.app import run


@pytest.fixture
def command(cache, capsys):
    def call(*arguments):
        return run(["cache", *map(str, arguments)]), *capsys.readouterr()

    return call


def test_packed_models_are_listed_and_removed(tiny, tiny_sibling, cache, command):
    assert command() == (0, f"Nothing in {cache}\n", "")
    LLM(tiny, draft=[tiny_sibling, "self"])
    [packed] = cache.glob("sibling*.packed")
    packed.with_name(f"{packed.name}.77.part").write_text("left by a kill")
    (cache / "notes.packed").write_text("not ours")

    def listed():
        return [line.split()[:3:2] for line in command("list")[1].splitlines()[2:-1]]

    assert listed() == [*[[tiny_sibling.name, "q4"]] * 2, [tiny.name, "q4"], [tiny.name, "q8"]]
    assert command("remove", tiny, "--precision", "q4")[0] == 0
    assert command("remove", packed.name.split("-")[-2])[0] == 0
    assert listed() == [[tiny.name, "q8"]]
    assert command("remove", "--all")[0] == 0
    assert [path.name for path in cache.glob("*.packed*")] == ["notes.packed"]
    assert LLM(tiny).generate("Hi").token_ids


@pytest.mark.parametrize("names", [[], ["NAME", "other"], ["NAME", "--all"], ["*"], [""]])
def test_nothing_is_removed_unless_every_name_is_known(tiny, cache, command, names):
    LLM(tiny)
    status, _, error = command("remove", *(name.replace("NAME", tiny.name) for name in names))
    assert (status, "forerun cache lists them" in error) == (2, True)
    assert list(cache.glob("*.packed"))
