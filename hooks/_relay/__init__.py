"""Plugins in a helper process: a supervisor starts a worker there, which follows a journal."""
