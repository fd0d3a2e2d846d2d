"""Renders a conversation with a model's chat template, and tokenizes the prompt."""
