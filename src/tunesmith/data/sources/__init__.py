"""Finding the data: files, folders, URLs, datasets and streams."""
