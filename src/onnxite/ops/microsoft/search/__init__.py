"""Text generation: searches that run a decoder subgraph once for each token."""
