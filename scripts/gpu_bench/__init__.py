"""The benchmarks of scripts/gpu-check."""
