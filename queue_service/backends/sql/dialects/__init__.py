"""What differs between the databases, one small module each."""
