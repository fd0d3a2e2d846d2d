"""What is kept for a sequence between passes: KV pages, prefixes and hidden states."""
