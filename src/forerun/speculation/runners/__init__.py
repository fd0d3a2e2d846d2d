"""Runs a draft model or a head over drafts, and keeps its KV in step."""
