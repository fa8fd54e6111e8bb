name: repulsive
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.15
  - make
  - pip
  # conda-forge has no Python 3.15 build of PyTorch, scikit-learn or Jupyter Book's dependencies.
  # pip installs every library, so that the versions are those of `make setup`.
  - pip:
      - --constraint constraints.txt
      - --editable .[book,test]
      - jupyterlab
