"""Using an average: as a copy, in the live model, or in a model of the user's."""
