"""What would go wrong with a model under DataParallel, and how its norms stand."""
