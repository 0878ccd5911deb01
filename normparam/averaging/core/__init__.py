"""The tracker, which owns the averages, and its parts."""
