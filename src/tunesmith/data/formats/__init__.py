"""Dataset formats: from a record's fields to a Conversation or a Document.

Start at `rows.py`. It looks a record up in the table of `catalog.py`, whose entry names the
function in `layouts.py` that builds the turns. A new shape of row needs one of each.
"""
