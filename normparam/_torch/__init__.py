"""The only package that touches torch's private names. A test pins each assumption."""
