"""Tools for the weights of any model. Nothing here knows our norms."""
