"""A request's sampling options, history and grammar."""
