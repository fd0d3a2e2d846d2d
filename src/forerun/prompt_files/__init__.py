"""Reads the files of prompts that `generate`, `check`, `bench` and `train` take."""
