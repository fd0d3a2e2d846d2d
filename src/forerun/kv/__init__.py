"""What a sequence keeps between passes: KV pages, cached prefixes and hidden states."""
