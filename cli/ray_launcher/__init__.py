"""`serve --launcher ray`. docs/ray.md is the manual."""
