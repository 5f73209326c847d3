"""What reads the topics."""
