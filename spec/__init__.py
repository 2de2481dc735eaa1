"""Plain descriptions that every part shares. Nothing here loads a model or opens a socket."""
