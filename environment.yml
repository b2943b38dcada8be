# The dependencies are declared once, in pyproject.toml.
name: paperlib
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - -e .[dev]
