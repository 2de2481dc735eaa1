"""The parts of scripts/ceilings.py."""
