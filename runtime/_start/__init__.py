"""The start of a process: its launcher, its peers, its compilation cache and its devices."""
