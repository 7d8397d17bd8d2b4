"""The user's own code: finding it, hashing it, and importing exactly the version that was hashed."""
