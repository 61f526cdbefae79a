"""What the user asked for, without data."""
