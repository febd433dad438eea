"""Runs an analysis file, reusing the steps whose inputs did not change."""
