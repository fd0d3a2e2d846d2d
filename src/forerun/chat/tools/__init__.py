"""The tools that a model is offered, and the parsing of its tool calls."""
