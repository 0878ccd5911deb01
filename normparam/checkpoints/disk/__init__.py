"""Checkpoints on disk: finding them, reading them without their code, and writing their mean."""
