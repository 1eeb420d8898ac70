# Two daemons with a GPU each, at attnd-0.attnd:8000 and attnd-1.attnd:8000. First:
#
#   kubectl create secret generic attnd --from-literal=api-key="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: attnd
spec:
  clusterIP: None # each daemon holds its own sessions, so it needs a name of its own
  selector: {app.kubernetes.io/name: attnd}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: attnd
spec:
  serviceName: attnd
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: attnd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: attnd}
    spec:
      terminationGracePeriodSeconds: 660 # to finish requests and save 64 GiB at 125 MiB/s
      automountServiceAccountToken: false
      enableServiceLinks: false # they would add ATTND_* variables
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: attnd
          image: attnd:0.2.0 # built from deploy/Dockerfile, and pushed to your registry
          env:
            - {name: ATTND_DEVICE, value: cuda}
            - {name: ATTND_API_KEY_FILE, value: /run/secrets/attnd/api-key}
            - {name: ATTND_STATE_DIR, value: /var/lib/attnd/state}
            - {name: ATTND_SPILL_DIR, value: /var/cache/attnd}
            - {name: ATTND_HOST_LIMIT, value: 16Gi}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 22Gi}
            limits: {nvidia.com/gpu: 1, memory: 22Gi} # --host-limit, --max-inflight, and room to spare
          startupProbe: # nine minutes to restore those caches, and as long again for weights
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 1
            failureThreshold: 1200
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /run/secrets/attnd, readOnly: true}
            - {name: state, mountPath: /var/lib/attnd}
            - {name: spill, mountPath: /var/cache/attnd}
      volumes:
        - name: key
          secret: {secretName: attnd}
        - name: spill # the disk tier, on the node's own disk; it outlives a container, and not the pod
          emptyDir: {}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi} # for 64 GiB of caches; there is one saved copy at a time
