"""Forerun's own speed."""
