# One pod that runs `freshet standalone`, with the storage settings also in fe.conf.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

patches:
  - path: standalone.yaml
  - target: {name: freshet-be.*}
    path: delete.yaml
  - target: {kind: PodDisruptionBudget}
    path: delete.yaml
