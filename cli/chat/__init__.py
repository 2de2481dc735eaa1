"""`greenroom chat`, a terminal client."""
