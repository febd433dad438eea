"""The whole-event model: all of an event's objects are unfolded together."""
