apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: freshet-fe
spec:
  replicas: 1
  template:
    spec:
      containers:
        - name: freshet
          args:
            - standalone
            - --config=/etc/freshet/fe.conf
            - --data-dir=/var/lib/freshet
            - --log-format=json
            - --bind=0.0.0.0
            - --advertise=$(POD).freshet-fe.$(NAMESPACE).svc
