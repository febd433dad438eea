"""The per-object model: each jet, or each row of features, is unfolded on its own."""
