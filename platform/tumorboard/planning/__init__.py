"""The time budget, the cost model and the planner. This package does not import Ray."""
