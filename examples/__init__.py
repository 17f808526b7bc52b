"""Complete services to copy. The wheel does not include them."""
