# The secrets are applied separately, so that an upgrade neither needs them nor replaces them. Git
# ignores the files `password` and `token`. Neither may end in a line break:
#
#   printf %s "$(openssl rand -hex 24)" > token
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

generatorOptions:
  disableNameSuffixHash: true
  labels:
    app.kubernetes.io/name: freshet

secretGenerator:
  - name: freshet-root-password
    files: [password]
  - name: freshet-cluster-token
    files: [token]
