"""Accuracy, and how well drafters guess."""
