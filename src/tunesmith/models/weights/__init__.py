"""A model's weights: reading, placing, sharding, streaming and writing them."""
