# From the checkout: conda env create -f environment.yml && conda activate hazardnb
# The dependencies are listed once, in pyproject.toml.
name: hazardnb
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --editable .[dev]
