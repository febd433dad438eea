"""What both networks share: the training loop and model files."""
