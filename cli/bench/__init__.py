"""The load generator behind `greenroom bench`."""
