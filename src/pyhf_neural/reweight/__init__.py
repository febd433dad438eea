"""DSNN reweighting: features, networks, calibration, the BDT baseline and closure."""
