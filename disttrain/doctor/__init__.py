"""`disttrain doctor`: try a layout on this machine, and name the fix for what fails."""
