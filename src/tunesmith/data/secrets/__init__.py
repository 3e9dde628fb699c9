"""Keys and passwords in the data: `scanner` finds them, and `removal` takes them out."""
