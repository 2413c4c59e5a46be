"""Recording other people's training loops as they run."""
