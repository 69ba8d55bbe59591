"""Private: argument checks, and arithmetic on sizes."""
