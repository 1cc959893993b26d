"""Drives an adapter through the steps that the judge needs to see."""
