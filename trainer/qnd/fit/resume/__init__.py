"""What lets a script that runs again from its top go on where it had stopped."""
