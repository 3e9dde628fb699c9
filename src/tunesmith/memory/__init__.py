"""Memory planning: the estimate, and the search for the fastest memory options that fit."""
