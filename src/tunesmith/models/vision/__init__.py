"""Images in the forward pass: the vision tower, its cached output, and the decoder's inputs."""
