"""Runs each of several models in a child process, which is started when a request needs it."""
