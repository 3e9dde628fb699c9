"""`predict`: a model's reply to each row of some data, written beside that row."""
