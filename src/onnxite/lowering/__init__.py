"""Graph to loops, for any back end: the memory plan, the entry, control flow, vector math."""
