"""Graph to graph: the rewrites that any back end would want. `driver.pipeline` has their order."""
