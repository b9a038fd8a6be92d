"""Estimators for one discrete action, which run in NumPy and need no fitted dynamics network."""
