"""The kinds of drafter: each adds guesses to a round's drafts."""
