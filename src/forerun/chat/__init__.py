"""From conversations, tools and schemas to requests, and from tokens to events."""
