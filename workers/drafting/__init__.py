"""Drafting with weights: a draft model or a head guesses, for as long as the guesses repay the time."""
