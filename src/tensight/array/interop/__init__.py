"""Other libraries' arrays: taking them in without a copy, and giving the same kind back."""
