"""Planning memory: the estimate, and the search for the fastest options that fit."""
