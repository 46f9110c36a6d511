# Needs a Secret named orchestrator, with ORCHESTRATOR_DATABASE, ORCHESTRATOR_SECRET and
# ORCHESTRATOR_API_KEY. See docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orchestrator
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  selector:
    matchLabels: { app: orchestrator }
  template:
    metadata:
      labels: { app: orchestrator }
    spec:
      enableServiceLinks: false # they would set ORCHESTRATOR_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 50 # preStop, then drain_seconds, then closing
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: orchestrator }
      containers:
        - name: orchestrator
          image: responses-orchestrator:0.1.0
          args: [serve]
          envFrom:
            - secretRef: { name: orchestrator }
          env:
            - { name: ORCHESTRATOR_ENGINE, value: "http://engine:8000" }
          ports:
            - { name: http, containerPort: 8080 }
          # A restart cures no outage of the database or the engine, so only readiness asks them.
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop: # until the Service has stopped sending requests here
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 1280Mi } # for more, raise max_held_bytes too: see docs/security.md
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: scratch, mountPath: /data, subPath: data }
            - { name: scratch, mountPath: /tmp, subPath: tmp }
      volumes:
        - { name: scratch, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: orchestrator
spec:
  selector: { app: orchestrator }
  ports:
    - { name: http, port: 8080, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: orchestrator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: orchestrator }
