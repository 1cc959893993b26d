"""Processes that host one framework each. The parent imports no framework."""
