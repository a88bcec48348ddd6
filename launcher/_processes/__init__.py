"""This host's processes: how they start and stop, their output, and what they leave behind."""
