"""Matrix products, and the layers that are made of them."""
