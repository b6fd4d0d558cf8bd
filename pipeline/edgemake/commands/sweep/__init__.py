"""Build many configs as one graph and compare them."""
