"""`disttrain verify`: record a script's first updates on two layouts, and compare them."""
