"""The datasets, each made once in the work folder, with a table of the right answers."""
