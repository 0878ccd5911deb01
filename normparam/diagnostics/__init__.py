"""Looking at a model: the audit, the Lipschitz bound, and their plots."""
