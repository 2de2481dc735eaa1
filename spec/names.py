"""The names that callers give to weight versions and adapters. They are safe in a log, a header and a URL."""

NAME_PATTERN = r"\A[A-Za-z0-9_][A-Za-z0-9_.:/@+=-]{0,199}\Z"
