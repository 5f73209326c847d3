"""What people and their programs call."""
