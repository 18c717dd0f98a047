"""What operators of every family share. It registers none."""
