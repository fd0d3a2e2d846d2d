"""Measuring speed: `forerun check` and `forerun bench`."""
