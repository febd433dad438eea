"""From classifier scores to factors: the test for a difference, the fit, and its covariance."""
