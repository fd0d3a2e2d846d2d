"""Ollama's Gemma 3 files, whose headers leave out what its own engine takes for granted."""

from typing import Any

# The 4B, 12B and 27B models stretch the RoPE of their global layers eightfold.
_STRETCHED_LAYER_COUNTS = (34, 48, 62)
# Ollama keeps its templates outside the file. Gemma has no system turn.
_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{% set glued = loop.previtem and loop.previtem.role == 'system' and message.role == 'user' %}"
    "{% if not glued %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{% endif %}"
    "{{ message.content | trim }}"
    "{% set glues = not loop.last and message.role == 'system' and loop.nextitem.role == 'user' %}"
    "{{ '\n\n' if glues else '<end_of_turn>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def completed(metadata: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys that llama.cpp's converter writes, whose files all have rope.freq_base."""
    if metadata.get("general.architecture") != "gemma3" or "gemma3.rope.freq_base" in metadata:
        return metadata
    implied = {
        "gemma3.rope.freq_base": metadata.get("gemma3.rope.global.freq_base"),
        "tokenizer.chat_template": _TEMPLATE,
    }
    if metadata.get("gemma3.block_count") in _STRETCHED_LAYER_COUNTS:
        implied["gemma3.rope.scaling.factor"] = 8.0
    # Some state a cap on logits, which Gemma 3 does not have and Ollama does not apply.
    return implied | metadata | {"gemma3.final_logit_softcapping": None}
