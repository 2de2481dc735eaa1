"""Guesses at the next tokens, which a step verifies. A wrong guess costs time and nothing else."""
