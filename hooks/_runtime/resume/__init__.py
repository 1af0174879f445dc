"""An exact resume: each rank's place in its data, and its random generators."""
