"""Images for vision-language models: decoding them, and running the model's own processor."""
