# For a CUDA machine. In a checkout: conda env create -f environment.yml
name: brgpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      # PyPI's torch and faiss-gpu bring their own CUDA libraries; only the driver is needed.
      - --editable .[gpu]
