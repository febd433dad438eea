"""Files and arrays to chunks of events: expressions, objects, layouts and histograms."""
