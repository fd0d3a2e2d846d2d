"""The wire format of OpenAI's chat and text completions."""
