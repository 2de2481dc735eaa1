"""The ops in plain torch: the oracle for the other back ends, and the fallback without them."""
