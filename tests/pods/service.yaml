# service.py in three pods. The Roles come from `aioleader rbac`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: billing
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: billing
spec:
  replicas: 3
  minReadySeconds: 5 # A new pod has its seat before an old one stops.
  selector:
    matchLabels: {app: billing}
  template:
    metadata:
      labels: {app: billing}
    spec:
      serviceAccountName: billing
      # 5 s for requests, 20 s each for the shards and the election, and time to release.
      terminationGracePeriodSeconds: 50
      containers:
        - name: billing
          image: localhost/aioleader-tests:1
          args: [uvicorn, "service:app", --host=0.0.0.0, --timeout-graceful-shutdown=5, --no-access-log]
          securityContext: {readOnlyRootFilesystem: true}
          readinessProbe:
            httpGet: {path: /leader, port: 8000}
            periodSeconds: 1
          livenessProbe:
            httpGet: {path: /healthz, port: 8000}
            initialDelaySeconds: 10
