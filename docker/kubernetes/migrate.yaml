# Run before each rollout, with `kubectl replace --force`. A current schema is left as it is.
apiVersion: batch/v1
kind: Job
metadata:
  name: orchestrator-migrate
spec:
  backoffLimit: 4
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false # they would set ORCHESTRATOR_PORT to a URL
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: migrate
          image: responses-orchestrator:0.1.0
          args: [db, upgrade]
          env:
            - name: ORCHESTRATOR_DATABASE
              valueFrom:
                secretKeyRef: { name: orchestrator, key: ORCHESTRATOR_DATABASE }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
