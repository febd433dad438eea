"""What the default reweighter and the statistical tests see of an event."""
