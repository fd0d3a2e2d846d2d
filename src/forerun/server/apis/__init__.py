"""The wire formats of OpenAI's and Anthropic's APIs, and what they share."""
