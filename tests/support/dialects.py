"""Tiny checkpoints whose tokenizers and chat templates differ as published ones do."""

import json

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from checkpoints import TEMPLATE, make_checkpoint

PROSE = "The quick brown fox jumps over the lazy dog, and then it sleeps in the warm sun."
CODE = "def total(items):\n    for item in items:\n        yield item.price * 1024\n\n\nprint(2026)"
ACCENTS = "Größe, déjà vu and naïve cafés; привет, мир."
# The tokenizers are not trained on these, so they spell them a byte at a time.
UNSEEN = "你好，世界。🦊 is a fox 🙂"
_INSTRUCT = (
    "<s>{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}</s>"
    "{% elif m.role == 'system' %}[SYS] {{ m.content }}[/SYS]"
    "{% else %}[INST] {{ m.content }}[/INST]{% endif %}{% endfor %}"
)


def _trained(tokenizer, size, **options):
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    tokenizer.train_from_iterator([PROSE, CODE, ACCENTS] * 3 + [PROSE], trainer)
    return tokenizer


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, controls = pre_tokenizers.ByteLevel.alphabet(), ["<|im_start|>", "<|im_end|>"]
    _trained(tokenizer, 350, initial_alphabet=alphabet, special_tokens=controls)
    return tokenizer, "<|im_end|>", TEMPLATE


def sentencepiece(legacy):
    """As Llama 2's, with byte fallback. Its conversions put the first space there in two ways."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    controls = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYS]", "[/SYS]"]
    model = json.loads(_trained(tokenizer, 130, special_tokens=controls).to_str())["model"]
    pieces = [*model["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    ids, merges = {piece: id for id, piece in enumerate(pieces)}, map(tuple, model["merges"])
    tokenizer = Tokenizer(models.BPE(ids, list(merges), unk_token="<unk>", byte_fallback=True))
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(controls)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer, "</s>", _INSTRUCT


def gemma_pieces():
    """SentencePiece with no space put before a text."""
    tokenizer, end, template = sentencepiece(legacy=True)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer, end, template


def word_pieces():
    """Its tokens do not say where the spaces were."""
    ids = {"[UNK]": 0, "[SEP]": 1, "a": 2, "##a": 3}
    return Tokenizer(models.WordPiece(ids)), "[SEP]", TEMPLATE


DIALECTS = {
    "bytes": byte_level,
    "pieces": lambda: sentencepiece(legacy=False),
    "old pieces": lambda: sentencepiece(legacy=True),
    "words": word_pieces,
}


def make_speaker(folder, dialect, **changes):
    tokenizer, end, template = (DIALECTS | {"gemma pieces": gemma_pieces})[dialect]()
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 512}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.token_to_id(end)}
    make_checkpoint(folder, **sizes | ends | changes)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": end, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
