"""How a sweep draws the values of its trials, and which trials it prunes."""
