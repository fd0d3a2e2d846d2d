"""Tiny models that embed or fill in a middle, and a hub cache to put models in."""

import shutil

from tokenizers import Tokenizer, processors

from checkpoints import edit_json, make_checkpoint
from systems import WINDOWS

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
PREFIX, SUFFIX, MIDDLE, REPOSITORY, FILE = range(258, 263)


def make_coder(folder, **changes):
    """As in Qwen's tokenizers, the markers are added tokens that are not special."""
    make_checkpoint(folder, vocab_size=263, max_position_embeddings=8192, **changes)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def make_embedder(folder, mode="lasttoken", normalises=True, chats=False, family="qwen3", **saved):
    """Returns the model as sentence-transformers runs it, which has also saved it in `folder`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    base = make_checkpoint(folder.with_name(f"{folder.name}-base"), family, head_dim=16)
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    closing = [("<|im_end|>", 257)]
    tokenizer.post_processor = processors.TemplateProcessing("$A <|im_end|>", None, closing)
    tokenizer.save(str(base / "tokenizer.json"))
    settings = {"pad_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    edit_json(
        base / "tokenizer_config.json", **settings, **{} if chats else {"chat_template": None}
    )
    body = Transformer(str(base), max_seq_length=200, model_kwargs={"dtype": "float32"})
    modules = [body, Pooling(64, mode), *[Normalize()] * normalises]
    SentenceTransformer(modules=modules, device="cpu", **saved).save(
        str(folder), create_model_card=False
    )
    return SentenceTransformer(str(folder), device="cpu")


def put_in_cache(cache, repo, *sources):
    """As the hub's client stores a download: blobs, and a snapshot of links to them."""
    root, commit = cache / f"models--{repo.replace('/', '--')}", "a" * 40
    for name in ("blobs", "refs"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "refs" / "main").write_text(commit)
    for source in sources:
        for path in filter(lambda path: path.is_file(), [source, *source.rglob("*")]):
            name = path.relative_to(source) if path != source else path.name
            link = root / "snapshots" / commit / name
            link.parent.mkdir(parents=True, exist_ok=True)
            if WINDOWS:  # where most users may make no links
                shutil.copy(path, link)
                continue
            link.symlink_to(shutil.copy(path, root / "blobs" / str(name).replace("/", "-")))
    return root
