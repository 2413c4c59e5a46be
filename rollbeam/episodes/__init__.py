"""The Episodes batch, its spaces, and its form as flat rows."""
