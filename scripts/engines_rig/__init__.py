"""The parts of scripts/engines.py."""
