"""The folder in which a task runs the script, and the files that it writes there."""
