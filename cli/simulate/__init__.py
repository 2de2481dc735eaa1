"""`greenroom simulate`: the real router, schedulers and planner, over workers that only take time."""
