"""cDDPM unfolding: pairs, the prior fitted to moments, diffusion, and spectra with their covariance."""
