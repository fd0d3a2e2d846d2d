"""The chat page, with its scripts and styles."""
