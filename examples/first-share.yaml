# A notebook that books 8 GiB of one GPU, and leaves the rest of the card to other pods.
apiVersion: v1
kind: Pod
metadata:
  name: notebook
spec:
  containers:
    - name: notebook
      image: quay.io/jupyter/pytorch-notebook:cuda12-latest
      resources:
        limits:
          nvidia.com/gpumem: 8192  # MiB
