"""The conductor serves the virtual models: `auto`, collaborations and upstreams."""
