"""The actors that need no model, and the hosts and supervisor that run all actors."""
