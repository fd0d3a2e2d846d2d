"""Runs a draft model, draft head or block drafter over drafts, and keeps its KV in step."""
