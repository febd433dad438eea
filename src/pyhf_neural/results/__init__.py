"""What the networks hand on to workspaces, reports and exports. Nothing here needs torch."""
