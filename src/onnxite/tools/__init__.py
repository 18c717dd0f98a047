"""Looking at a model: its facts, its speed, and whether its answers are right."""
