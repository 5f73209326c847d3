# A node file for `gpubus up --nodes`, with one card in MIG mode.
nodes:
  - name: mig
    gpus:
      - {model: NVIDIA H100 80GB HBM3, mig: true}
