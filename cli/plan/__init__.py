"""`greenroom plan`, which says what a model would take of a device."""
