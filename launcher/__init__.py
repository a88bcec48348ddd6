"""What `muster run` does: it starts a job's processes, watches them, and restarts them.

It has no public names. See "The launcher" in docs/architecture.md.
"""

__all__: list[str] = []
