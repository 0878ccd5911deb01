"""Model averaging: the stack, its schedules, and what is built from it."""
