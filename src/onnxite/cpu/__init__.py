"""The CPU back end. Each idea's node, pass and schedule share a folder; `back_end` joins them."""
