"""Snapshots in other projects' formats: one module for each, behind `contract.Writer`."""
