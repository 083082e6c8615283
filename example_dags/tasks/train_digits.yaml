name: digits
num_nodes: 2
workdir: digits

resources:
  image_id: pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime
  cpus: 0.5+
  memory: 2

envs:
  EPOCHS: 20
  OMP_NUM_THREADS: 1

# scikit-learn ships the data set.
setup: pip install --quiet --disable-pip-version-check --root-user-action=ignore scikit-learn

# torchrun finds its peers through the PET_* variables.
run: |
  echo "Rank $RANK runs on the node $KONDUKTOR_NODENAME."
  torchrun train.py
