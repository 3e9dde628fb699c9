"""`serve`: OpenAI's API over a few models, and a page that chats with them."""
