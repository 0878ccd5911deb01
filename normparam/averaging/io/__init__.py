"""Saving and loading averages, and post-hoc snapshots."""
