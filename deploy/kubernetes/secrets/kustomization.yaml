# Apart from the rest, so that an upgrade neither needs the secrets nor replaces them. Git ignores the
# two files. Neither may end in a line break:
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
