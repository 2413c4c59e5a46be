"""Rollbeam's datasets: their commit log and data files, and writing, reading and maintaining them."""
