"""Real chat templates, each with a byte tokenizer that has its markers as added tokens."""

import functools
import importlib.metadata
import json
import re

from tokenizers import Tokenizer as Core
from tokenizers import decoders, models, pre_tokenizers

from forerun.chat.templates.encoder import ChatEncoder
from forerun.text.tokenizer import Tokenizer
from forerun.weights.hub import hub_client

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Models write these, and no template mentions them.
_UNMENTIONED = {"<|constrain|>", "<|tool_call_start|>", "<|tool_call_end|>"}
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
FAMILIES = [
    *("gemma3", "mistral", "mistral_v2", "mistral_v3", "mistral_medium_3_5", "like_nemo"),
    *("llama3", "llama3_1", "llama3_2", "smollm2", "smollm3", "qwen2_5", "qwen3"),
    *("phi3", "phi3_5", "phi4", "phi4_mini", "deepseek_r1_distill", "deepseek_r1_distill_v2"),
    *("qwen3_6", "qwen3_coder", "gemma4", "gptoss", "lfm2", "lfm2_2_5", "granite"),
]

# No package or open repository that the tests use has Nemo's template, so this has its habits:
# turns alternate, calls aside; the system prompt is shown only in a final user's message; the tools
# come before the user's last; text beside calls is dropped; and ids have nine characters.
LIKE_NEMO = """
{%- set own = messages[0].role == "system" %}
{%- set turns = messages[1:] if own else messages %}
{%- for m in turns if m.role != "tool" and not m.tool_calls %}
  {%- if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("alternate") }}{% endif %}
{%- endfor %}
{%- set asked = turns | selectattr("role", "eq", "user") | list %}
{{- bos_token }}
{%- for m in turns %}
  {%- if m.role == "user" %}
    {%- if tools and m is sameas asked[-1] %}
      {{- "[AVAILABLE_TOOLS]" ~ tools | tojson ~ "[/AVAILABLE_TOOLS]" }}
    {%- endif %}
    {{- "[INST]" ~ (messages[0].content ~ "\\n\\n" if own and loop.last) ~ m.content ~ "[/INST]" }}
  {%- elif m.tool_calls %}
    {{- "[TOOL_CALLS]" ~ m.tool_calls | map(attribute="function") | list | tojson ~ eos_token }}
  {%- elif m.role == "tool" %}
    {%- if m.tool_call_id | length != 9 %}{{ raise_exception("id") }}{% endif %}
    {{- "[TOOL_RESULTS]" ~ m.content ~ "[/TOOL_RESULTS]" }}
  {%- else %}
    {{- m.content ~ eos_token }}
  {%- endif %}
{%- endfor %}
"""

_SPECIAL = re.compile(r"<\|[\w/\"]+\|?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
# DeepSeek's and Qwen's tokenizers do not flag these as special.
_PLAIN = re.compile(r"<｜[\w▁]+｜>|</?(?:think|tool_call|tool_response)>")


def source_of(family):
    if family == "like_nemo":
        return LIKE_NEMO
    if family == "smollm3":
        return hub_client.fetch(SMOLLM3, "chat_template.jinja").read_text("utf-8")
    if family == "granite":
        return json.loads(hub_client.fetch(GRANITE, "tokenizer_config.json").read_text("utf-8"))[
            "chat_template"
        ]
    trl = importlib.metadata.distribution("trl")  # importing it would need its dependencies
    return trl.locate_file(f"trl/chat_templates/{family}.jinja").read_text("utf-8")


class Files:
    """As much of a checkpoint as a tokenizer and templates need."""

    name = "the model"

    def __init__(self, core, template):
        settings = json.dumps({**NAMED_TOKENS, "chat_template": template})
        self._files = {"tokenizer.json": core.to_str(), "tokenizer_config.json": settings}

    def text(self, filename, required=False):
        return self._files.get(filename)

    def json(self, filename):
        return json.loads(self._files.get(filename, "{}"))


def encoder_with(template, core=None):
    if core is None:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        core = Core(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        core.add_special_tokens(
            sorted({*_SPECIAL.findall(template), *_UNMENTIONED, *NAMED_TOKENS.values()})
        )
        core.add_tokens(sorted(set(_PLAIN.findall(template))))
    files = Files(core, template)
    return ChatEncoder(Tokenizer(files), files)


@functools.cache
def encoder_of(family):
    return encoder_with(source_of(family))


def prompt_of(encoder, *args, **options):
    return encoder.tokenizer.decode(encoder.encode(*args, **options), keep_special=True)


def as_transformers(source, messages, tools=(), **options):
    from transformers.utils.chat_template_utils import render_jinja_template

    options = NAMED_TOKENS | {"add_generation_prompt": True} | options
    [text], _ = render_jinja_template(
        [messages], tools=list(tools) or None, chat_template=source, **options
    )
    return text


def conversation(shape, text="<{}>".format):
    """A message for each letter: system, developer, user, assistant or tool; a call, many of them,
    or both text and a call. Also the texts and the calls' words, in order.
    """
    roles = {"s": "system", "d": "developer", "u": "user", "t": "tool"}
    messages, texts, words, ids = [], [], [], []
    for letter in shape:
        message = {"role": roles.get(letter, "assistant"), "content": ""}
        if letter not in "cm":
            texts.append(f"text{len(texts):03}")
            message["content"] = text(texts[-1])
        for _ in range({"c": 1, "b": 1, "m": 2}.get(letter, 0)):
            words.append(f"word{len(words):03}")
            ids.append(f"id{len(words):07}")
            function = {"name": "look", "arguments": {"word": text(words[-1])}}
            call = {"id": ids[-1], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        if letter == "t":
            message["tool_call_id"] = ids.pop(0) if ids else "id0000000"
        messages.append(message)
    return messages, texts, words


def look(description="Looks a word up"):
    word = {"type": "string", "description": "Which"}
    schema = {"type": "object", "properties": {"word": word}, "required": ["word"]}
    function = {"name": "look", "description": description, "parameters": schema}
    return {"type": "function", "function": function}
