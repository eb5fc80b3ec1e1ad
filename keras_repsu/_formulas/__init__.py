"""The mathematics: each family's forward formula, and its one table of parameters."""
