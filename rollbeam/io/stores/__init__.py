"""What `Location` runs on: local disk and one client for each cloud."""
