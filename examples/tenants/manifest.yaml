apiVersion: v1
kind: ServiceAccount
metadata:
  name: tenants
  namespace: shop
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tenants
  namespace: shop
spec:
  replicas: 3
  minReadySeconds: 5 # In a rollout, a new pod joins the shards before an old one stops.
  selector:
    matchLabels: {app: tenants}
  template:
    metadata:
      labels: {app: tenants}
    spec:
      serviceAccountName: tenants
      # 5 s for requests, 20 s each for the shards and the election, and time to release.
      terminationGracePeriodSeconds: 50
      containers:
        - name: tenants
          image: tenants:1.0
          command: [uvicorn, "main:app", --host=0.0.0.0, --timeout-graceful-shutdown=5]
          env:
            - name: DATABASE_URL
              valueFrom:
                secretKeyRef: {name: tenants-database, key: url}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: ADDRESS
              value: http://$(POD_IP):8000
          ports:
            - {name: http, containerPort: 8000}
          securityContext: {readOnlyRootFilesystem: true}
          startupProbe: # The port opens after the migration, which may take up to five minutes.
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe: # Answers 200 on every replica, leading or not.
            httpGet: {path: /leader, port: http}
          livenessProbe: # Fails only when a restart would help.
            httpGet: {path: /healthz, port: http}
---
apiVersion: v1
kind: Service
metadata:
  name: tenants
  namespace: shop
spec:
  selector: {app: tenants}
  ports:
    - {port: 80, targetPort: http}

# The rights of the shards cover all of the namespace's Leases, so the election and the migration's
# lock need no Role of their own. The rest of this file is the output of:
# aioleader rbac --shards --keys --events -n shop --service-account tenants
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aioleader:shards
  namespace: shop
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  - list
  - watch
  - create
  - update
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: aioleader:shards:shop:tenants
  namespace: shop
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: aioleader:shards
subjects:
- kind: ServiceAccount
  name: tenants
  namespace: shop
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aioleader:keys
  namespace: shop
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  - watch
  - create
  - update
  - delete
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: aioleader:keys:shop:tenants
  namespace: shop
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: aioleader:keys
subjects:
- kind: ServiceAccount
  name: tenants
  namespace: shop
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aioleader:events
  namespace: shop
rules:
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: aioleader:events:shop:tenants
  namespace: shop
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: aioleader:events
subjects:
- kind: ServiceAccount
  name: tenants
  namespace: shop
