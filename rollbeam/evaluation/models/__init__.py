"""Models that are fitted to logs for evaluation: action values, and the policy that made the logs."""
