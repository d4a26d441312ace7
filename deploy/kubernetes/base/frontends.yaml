# Clients connect to this Service. It routes only to frontends that are ready.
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
# This headless Service gives each pod a DNS name that stays the same when its IP address changes.
apiVersion: v1
kind: Service
metadata:
  name: freshet-fe
spec:
  clusterIP: None
  # Frontends must find each other before they are ready, since none is ready without a majority.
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
  # The pods start together, since one cannot become ready alone. An update still restarts them one
  # at a time.
  podManagementPolicy: Parallel
  # Gives the backends and the clients time to reconnect, before the next pod stops.
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/component: frontend
  template:
    metadata:
      labels:
        app.kubernetes.io/component: frontend
      # Annotations cannot carry a login, so a scrape that they set up gets no metrics for streams
      # and jobs. ../monitoring scrapes with a login.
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
      # One frontend to a machine, so that losing a machine cannot lose the Raft majority.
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
          # Allows the frontend up to 10 minutes to read its log.
          startupProbe:
            httpGet: {path: /api/live, port: http}
            periodSeconds: 2
            failureThreshold: 300
          # /api/health fails while there is no majority, and restarting this pod would not help.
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
