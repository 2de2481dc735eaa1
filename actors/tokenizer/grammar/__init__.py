"""From what a request demands of its answer to one grammar, in llguidance's Lark."""
