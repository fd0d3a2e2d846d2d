"""Checkpoints: finding them, reading them, and keeping their packed weights."""
