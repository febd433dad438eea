"""The optimizer, and inference on top of pyhf."""
