"""Products in fewer bits than their model has, where its user or the model allows it."""
