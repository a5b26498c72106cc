"""The direct route: each trainer rank sends each worker what it holds, and the worker proves it."""
