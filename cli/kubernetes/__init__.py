"""`topology export --kubernetes`. docs/kubernetes.md is the manual."""
