"""The default reweighter: an ensemble over folds, calibrated, and distilled into one small network."""
