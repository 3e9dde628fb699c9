"""Knowledge injection: turning documents into synthetic training data, called lessons."""
