# Has the Prometheus Operator scrape every node with a login, which the metrics of streams and jobs
# need. Create the account, and put its password in a file here that Git ignores:
#
#   CREATE USER prometheus IDENTIFIED BY 'a long secret';
#   GRANT SHOW_PRIV ON *.* TO prometheus;
#
#   printf %s 'a long secret' > password
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - pod-monitor.yaml

generatorOptions:
  disableNameSuffixHash: true
  labels:
    app.kubernetes.io/name: freshet

secretGenerator:
  - name: freshet-metrics-login
    literals: [username=prometheus]
    files: [password]
