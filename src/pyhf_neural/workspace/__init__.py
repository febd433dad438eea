"""Histograms to modifiers, channels and patches."""
