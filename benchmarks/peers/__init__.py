"""Beside other engines, and beside an earlier release."""
