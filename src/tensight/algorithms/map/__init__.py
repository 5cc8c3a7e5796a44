"""Applying a traced function to each element of arrays of any layout."""
