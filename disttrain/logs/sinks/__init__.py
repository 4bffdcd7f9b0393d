"""Where records go. A sink does not know what measured them."""
