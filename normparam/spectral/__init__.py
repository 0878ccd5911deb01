"""The parametrizations, their front ends, and the triggers that advance their state."""
