"""Constants that the command line needs before anything heavy is imported."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MAX_DRAFT_TOKENS = 64
