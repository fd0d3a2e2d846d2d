"""The tokens with which code models mark the parts of a fill-in-the-middle prompt."""

# For each role, its names in a GGUF header (`tokenizer.ggml.NAME_token_id`), latest first.
GGUF_NAMES = {
    "prefix": ("fim_pre", "prefix"),
    "suffix": ("fim_suf", "suffix"),
    "middle": ("fim_mid", "middle"),
    "pad": ("fim_pad",),
    "repository": ("fim_rep",),
    "file": ("fim_sep",),
}
# For each role, how Qwen, StarCoder and Granite, SantaCoder, DeepSeek and GLM spell it.
SPELLINGS = {
    "prefix": (
        "<|fim_prefix|>",
        "<fim_prefix>",
        "<fim-prefix>",
        "<｜fim▁begin｜>",
        "<|code_prefix|>",
    ),
    "suffix": (
        "<|fim_suffix|>",
        "<fim_suffix>",
        "<fim-suffix>",
        "<｜fim▁hole｜>",
        "<|code_suffix|>",
    ),
    "middle": (
        "<|fim_middle|>",
        "<fim_middle>",
        "<fim-middle>",
        "<｜fim▁end｜>",
        "<|code_middle|>",
    ),
    "pad": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    "repository": ("<|repo_name|>", "<repo_name>", "<reponame>"),
    "file": ("<|file_sep|>", "<file_sep>", "<filename>"),
}
REQUIRED = ("prefix", "suffix", "middle")


def setting_for(role: str) -> str:
    """The key of a marker among a tokenizer's named tokens."""
    return f"fim_{role}_token"
