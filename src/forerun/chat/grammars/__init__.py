"""Turns schemas and other constraints into the grammars that constrain decoding."""
