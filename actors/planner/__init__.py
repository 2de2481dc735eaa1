"""The planner: it holds the latency targets by starting and stopping engines."""
