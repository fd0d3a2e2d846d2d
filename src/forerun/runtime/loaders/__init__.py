"""Loads a target, a draft model or a head onto a backend."""
