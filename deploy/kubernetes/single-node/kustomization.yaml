# One pod that runs `freshet standalone`. It reads only fe.conf, so put storage settings there too.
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
