site_name: Muster
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - tables
  - fenced_code
nav:
  - index.md
  - tutorial.md
  - cluster.md
  - from-orbax.md
  - Train:
      - loop.md
      - checkpointing.md
      - sizing.md
      - everyday.md
  - Operate:
      - watching.md
      - hangs.md
      - rescue.md
  - Build on it:
      - barriers.md
      - testing.md
  - Look up:
      - reference.md
      - errors.md
  - Background:
      - benchmarks.md
      - architecture.md
      - format.md
