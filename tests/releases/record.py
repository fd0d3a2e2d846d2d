"""Records what the installed Forerun offers and stores, for later releases to be tested against.

At a release, from the repository's root:
PYTHONPATH=tests/support python tests/releases/record.py FOLDER
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import surface

from checkpoints import make_checkpoint
from serving import CHAT, COMPLETIONS, serving
from waiting import until

# It lies in a hub cache, since packed weights of a plain folder are known by its path and times.
MODEL = "example/tiny"
SNAPSHOT = Path("hub", "models--example--tiny", "snapshots", "0" * 40)
# At bf16 all kernels give the same bits.
ANSWERING = ["--precision=bf16", "--max-tokens=12", "--temperature=1", "--seed=4", "--logprobs=1"]
ANSWERING += ["--input=prompts.jsonl", "--output=answers.jsonl"]
DRAFTING = ["Hi", "--draft=head", "--draft-tokens=2", "--backend=torch", "--device=cpu"]
DRAFTING += ["--max-tokens=60", "--ignore-eos", "--explain", "--json"]
TRAINING = ["--context=40", "--threads=1"]
MEASURING = ["--prompts=prompts.jsonl", "--max-tokens=40", "--ignore-eos", "--json"]
REPORTS = {
    "check.json": ["check", "--draft=head"],
    "bench.json": ["bench", "--draft=head", "--draft-tokens=2"],
    "load.json": ["bench", "--concurrency=2", "--limit=2"],
}
TYPED = ["Hi", "añ 森\n+ a second line"]
SERVING = ["--draft-tokens=2", "--admin-key=root"]


def command(name, *flags):
    return [sys.executable, "-m", "forerun", name, "-m", MODEL, *flags]


def record_model():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 1024}
    make_checkpoint(SNAPSHOT, edit=lambda model: model.lm_head.weight.mul_(4), **sizes)
    (SNAPSHOT.parents[1] / "refs").mkdir()
    (SNAPSHOT.parents[1] / "refs" / "main").write_text(SNAPSHOT.name)


def record_training():
    subprocess.run(command("train", *TRAINING, "--output=head", "--minutes=0.5"), check=True)
    work = Path("run", "unfinished")
    with subprocess.Popen(command("train", *TRAINING, "--output=run", "--minutes=0.5")) as process:
        until((work / "state.safetensors").exists, 120)
        process.kill()
    for kind in ("training", "held-out"):  # a few examples show the format
        for path in sorted(work.glob(f"{kind}-*"))[2:]:
            path.unlink()


def record_outputs():
    prompts = [
        {"id": 7, "prompt": "añ 森"},
        {"messages": [{"role": "user", "content": "Hi"}]},
        "Hm",
    ]
    Path("prompts.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in prompts))
    for name, flags in REPORTS.items():
        Path(name).write_bytes(subprocess.check_output(command(*flags, *MEASURING)))
    Path("drafted.json").write_bytes(subprocess.check_output(command("generate", *DRAFTING)))
    subprocess.run(command("generate", *ANSWERING), check=True)


def record_user_state():
    from forerun.cli.chat_input import _history
    from forerun.runtime.trained_drafters import Trained, enlist

    shutil.rmtree("packed/trained", ignore_errors=True)  # training lists absolute paths
    enlist(Trained("head", speedup=9, rival="", lead=1))
    for message in TYPED:
        _history().store_string(message)


def record_surface():
    from forerun.server.apis.openai import bodies

    inner = ["speculation.draft_tokens", "speculation.origins", "stream_options.include_usage"]
    with serving(MODEL, *SERVING) as server:
        facts = {
            "python": sorted(set(surface.python_api())),
            "commands": sorted(set(surface.command_line())),
            "replies": sorted(set(surface.replies(server, "head"))),
            "metrics": sorted(set(surface.metrics(server))),
            "fields": {
                path: [f for f in (*body.model_fields, *inner) if surface.is_read(server, path, f)]
                for path, body in ((CHAT, bodies.ChatBody), (COMPLETIONS, bodies.CompletionBody))
            },
        }
    Path("surface.json").write_text(json.dumps(facts, indent=1) + "\n")


def main():
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    os.environ |= {
        "HF_HUB_CACHE": "hub",
        "FORERUN_CACHE": "packed",
    }
    os.environ["XDG_STATE_HOME"] = os.path.abspath("state")
    record_model()
    record_training()
    record_outputs()
    record_user_state()
    record_surface()
    for pattern in ("**/*lock", "**/*.part", "packed/*-q[48].packed"):
        for path in list(Path().glob(pattern)):
            path.unlink()


if __name__ == "__main__":
    main()
