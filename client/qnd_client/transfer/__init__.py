"""`qnd push`, `pull`, `ls` and `rm`: files on claims, through a helper pod, and in stores."""
