"""Experts in workers of their own, and the calls that attention makes to them."""
