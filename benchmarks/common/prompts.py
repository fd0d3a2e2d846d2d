"""The benchmarks' prompts: Spec-Bench's, edits of a given text, and other languages."""

import inspect
import json
import textwrap
from pathlib import Path

from forerun.config import DEFAULT_MODEL
from forerun.prompt_files.prompt_entries import read_prompts
from forerun.runtime.model import Model

TASKS = ("conversation", "translation", "summarization", "qa", "maths", "rag")


def spec_bench(path: Path, per_task: int) -> list[tuple[str, str]]:
    """The first turns of evenly spaced questions of each task, as (task, prompt)."""
    by_task: dict[str, list[str]] = {task: [] for task in TASKS}
    for line in path.read_text(encoding="utf-8").splitlines():
        question = json.loads(line)
        by_task[TASKS[(question["question_id"] - 81) // 80]].append(question["turns"][0])
    return [
        (task, prompts[(2 * index + 1) * len(prompts) // (2 * per_task)])
        for index in range(per_task)
        for task, prompts in by_task.items()
    ]


def articles(path: Path) -> str:
    return "\n\n".join(text for task, text in spec_bench(path, 20) if task == "summarization")


LETTER = (
    "Thank you for your letter of the ninth of May. We are sorry that the bookcase arrived with a "
    "cracked shelf, and that nobody answered when you rang the shop. A new shelf will be sent to "
    "you this week, at no charge, together with the four brass pins that hold it. You need not "
    "return the broken one. If the new shelf has not reached you by the end of the month, please "
    "write to us again, and we will refund the whole price of the bookcase."
)
PROGRAM = textwrap.dedent(inspect.getsource(spec_bench))
EDITS = [
    ("text", f"Replace 'bookcase' with 'cupboard' in this text. Change nothing else.\n\n{LETTER}"),
    (
        "text",
        "Correct the spelling in this text. Change nothing else.\n\n"
        + LETTER.replace("arrived", "arived").replace("together", "togehter"),
    ),
    ("program", f"Rename by_task to groups, and return the whole function.\n\n```\n{PROGRAM}```"),
    ("program", f"Return this function with its docstring removed.\n\n```\n{PROGRAM}```"),
]


# Text that a small English model cannot guess.
FOREIGN = [
    ("chinese", "请解释一下潮汐是怎样形成的。"),
    ("chinese", "写一篇关于秋天的短文。"),
    ("japanese", "おいしいお茶のいれ方を教えてください。"),
    ("russian", "Расскажи, почему небо голубое."),
]
BUILT_IN = {"edits": EDITS, "foreign": FOREIGN}


def prompts_of(name: str, per_task: int) -> list[tuple[str, str]]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if "question_id" in Path(name).read_text(encoding="utf-8"):
        return spec_bench(Path(name), per_task)
    return [(entry.category, str(entry.prompt)) for entry in read_prompts(Path(name))[:per_task]]


def news_of(questions: str, tokens: int, model: str = DEFAULT_MODEL) -> str:
    if not tokens:
        return ""
    tokenizer, news = Model.open(model).tokenizer, articles(Path(questions))
    return tokenizer.decode(tokenizer.encode(news.replace("Summarize: ", ""))[:tokens])
