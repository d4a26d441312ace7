apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: freshet
  labels:
    app.kubernetes.io/name: freshet
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: freshet
  podMetricsEndpoints:
    - port: http
      basicAuth:
        username: {name: freshet-metrics-login, key: username}
        password: {name: freshet-metrics-login, key: password}
