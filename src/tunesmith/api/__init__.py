"""The public functions, one in each file. Each command calls the function of its name."""
