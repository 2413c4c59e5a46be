"""A module for each contender, with a function for each of its jobs. Importing one counts as its start-up."""
