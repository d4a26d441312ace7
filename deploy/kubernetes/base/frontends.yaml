# For clients. It leads only to frontends that are ready.
apiVersion: v1
kind: Service
metadata:
  name: freshet
spec:
  selector:
    app.kubernetes.io/component: frontend
  ports:
    - {name: mysql, port: 9030}
    - {name: http, port: 8030}
---
# Gives each pod a name that outlasts its address.
apiVersion: v1
kind: Service
metadata:
  name: freshet-fe
spec:
  clusterIP: None
  # No frontend is ready until a majority has found one another.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/component: frontend
  ports:
    - {name: http, port: 8030}
    - {name: rpc, port: 9020}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: freshet-fe
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: frontend
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: freshet-fe
spec:
  replicas: 3
  serviceName: freshet-fe
  # The first pod cannot become ready alone. Updates still go one pod at a time.
  podManagementPolicy: Parallel
  # Time for the backends and the clients to come back, before the next pod stops.
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/component: frontend
  template:
    metadata:
      labels:
        app.kubernetes.io/component: frontend
      # These cannot carry a login, so such a scrape lacks streams and jobs. ../monitoring has one.
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8030"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # Two on one machine would make its loss the loss of a majority.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: frontend
      containers:
        - name: freshet
          image: freshet
          args:
            - fe
            - --config=/etc/freshet/fe.conf
            - --data-dir=/var/lib/freshet
            - --log-format=json
            - --bind=0.0.0.0
            - --advertise=$(POD).freshet-fe.$(NAMESPACE).svc
            - --peers=freshet-fe-0.freshet-fe.$(NAMESPACE).svc:9020
            - --peers=freshet-fe-1.freshet-fe.$(NAMESPACE).svc:9020
            - --peers=freshet-fe-2.freshet-fe.$(NAMESPACE).svc:9020
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: FRESHET_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: freshet-cluster-token, key: token}
            - name: FRESHET_ROOT_PASSWORD
              valueFrom:
                secretKeyRef: {name: freshet-root-password, key: password}
          ports:
            - {name: mysql, containerPort: 9030}
            - {name: http, containerPort: 8030}
            - {name: rpc, containerPort: 9020}
          # Up to 10 minutes to read its log.
          startupProbe:
            httpGet: {path: /api/live, port: http}
            periodSeconds: 2
            failureThreshold: 300
          # Not /api/health, since a restart does not bring a majority back.
          livenessProbe:
            httpGet: {path: /api/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /api/health, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/freshet}
            - {name: config, mountPath: /etc/freshet, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: freshet-fe}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
