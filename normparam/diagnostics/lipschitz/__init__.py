"""An upper bound on a whole model's Lipschitz constant."""
