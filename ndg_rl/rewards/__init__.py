"""The reward plugin interface, the built-in rewards and their registry."""
