"""Loads a target or a drafter onto a backend."""
