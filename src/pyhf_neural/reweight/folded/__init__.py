"""Reweighters that keep one classifier for each fold: the published DSNN and BDT, and version 1 model files."""
