"""HTTP in front of the actors: each API dialect translates to one internal request."""
