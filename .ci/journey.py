"""Uses an installed Forerun as a user would, and prints the tokens, to compare between systems.

It takes a folder to work in, needs tests/support on its path, and has to find both models cached.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from checkpoints import MEDIUM, SMALL
from serving import serving
from systems import interrupt

COMMAND = shutil.which("forerun", path=sysconfig.get_path("scripts"))
SAMPLED = ["--temperature=0.9", "--seed=1"]
LETTER = " ".join(f"On day {day} we rowed {day * 7 % 23} miles." for day in range(100))
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}


def generate(*arguments, piped=""):
    command = [COMMAND, "generate", "-m", SMALL, *map(str, arguments)]
    return subprocess.check_output(command, input=piped.encode()).decode()


def single_answers():
    for options in ([], SAMPLED):
        asked = ["Repeat the line above, twice.", "--max-tokens=48", "--logprobs=1", *options]
        plain, drafted = (
            json.loads(generate(*asked, "--json", *draft, piped="Grüße aus 東京, to all of you!"))
            for draft in (["--draft=none"], ["--draft=self", "--draft-tokens=3"])
        )
        assert drafted["logprobs"] == plain["logprobs"]
        assert drafted["stats"]["accepted_tokens"]
        yield plain["token_ids"]
    yield generate("--raw", "東京 東京 東京\n東京 東京", "--max-tokens=16")


def resumed_batch(folder):
    prompts, answers = folder / "prompts é.txt", folder / "answers é.jsonl"
    prompts.write_text("\n".join(f"Tell me about the number {n}." for n in range(6)), "utf-8-sig")
    files = ["--input", prompts, "--output", answers, *SAMPLED]
    generate(*files, "--max-tokens=8")
    generate(*files, "--max-tokens=24")  # redoes those that were cut off, and replaces the file
    whole = answers.read_bytes()
    answers.write_bytes(whole[: len(whole) // 2])  # as a kill leaves it
    generate(*files, "--max-tokens=24")
    lines = [json.loads(line) for line in answers.read_bytes().splitlines()]
    assert [line["index"] for line in lines] == list(range(6))
    return [line["token_ids"] for line in lines]


def served_answers():
    for restarted in (False, True):
        with serving(SMALL, "-m", MEDIUM, "--threads", 2) as server:
            schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
            for model in (SMALL, MEDIUM, SMALL):
                reply = server.chat("Name a city.", model=model, response_format=schema, seed=1)
                assert (reply.model, reply.choices[0].finish_reason) == (model, "stop")
                yield json.loads(reply.choices[0].message.content)
            reply = server.chat(
                f"{LETTER} Go on.", model=SMALL, max_tokens=24, logprobs=True, seed=1
            )
            assert (reply.usage.prompt_tokens_details.cached_tokens > 1000) == restarted
            yield [(one.token, round(one.logprob, 5)) for one in reply.choices[0].logprobs.content]
            interrupt(server.process)
            assert server.process.wait(120) == 0


if __name__ == "__main__":
    shutil.rmtree(folder := Path(sys.argv[1]), ignore_errors=True)
    folder.mkdir(parents=True)
    os.environ["FORERUN_CACHE"] = str(folder / "cache")
    for answer in (*single_answers(), *resumed_batch(folder), *served_answers()):
        sys.stdout.buffer.write(json.dumps(answer).encode() + b"\n")
