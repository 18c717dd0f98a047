"""Two products around a softmax, a block of keys at a time."""
