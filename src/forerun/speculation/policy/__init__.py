"""Decides what is worth drafting and verifying, from measured costs and acceptance chances."""
