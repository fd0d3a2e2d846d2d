"""What is worth drafting and checking, decided from measured costs and chances."""
