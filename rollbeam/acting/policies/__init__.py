"""Loading and running each kind of policy."""
