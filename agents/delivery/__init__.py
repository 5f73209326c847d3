"""Gets a booked card into its container, in the way that the node's runtime honours."""
