"""Private: from a call's description to its launches. Every op binds, remembers and runs its plans here."""
