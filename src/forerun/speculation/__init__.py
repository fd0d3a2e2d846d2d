"""Drafts tokens, and decides which of them to verify and accept."""
