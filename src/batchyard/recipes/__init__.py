"""The shipped recipes, one module for each piece of software."""
