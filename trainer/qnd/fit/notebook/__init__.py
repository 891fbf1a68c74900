"""Runs a notebook's code cells as the script. Imported only for one, since it loads IPython."""
