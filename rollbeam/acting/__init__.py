"""Policies, the per-environment state buffer and the rollout loop."""
