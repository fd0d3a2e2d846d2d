"""`forerun serve --learn`: distils the draft model on a server's answers while the server rests."""
