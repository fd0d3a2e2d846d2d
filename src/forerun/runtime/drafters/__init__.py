"""The kinds of drafter: how each is found, checked against its target, loaded and put to use."""
