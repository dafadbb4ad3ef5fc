"""Where the arrays lie in each kind of file."""
