"""Training many members at once, with the result of a plain loop over them."""
