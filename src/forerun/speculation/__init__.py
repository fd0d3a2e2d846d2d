"""Guessing tokens, and deciding which guesses to keep."""
