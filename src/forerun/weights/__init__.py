"""A model's files: the hub, safetensors, GGUF and the packed cache."""
