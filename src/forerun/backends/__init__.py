"""Backends run rows of tokens through a model."""
