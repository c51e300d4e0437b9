apiVersion: apps/v1
kind: Deployment
metadata: {name: api}
spec:
  replicas: 2
  selector:
    matchLabels: {app: orderflow}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: orderflow}
    spec:
      terminationGracePeriodSeconds: 30
      containers:
        - name: api
          image: orderflow
          args: [serve, SERVICE, --host=0.0.0.0, --port=8000]
          envFrom:
            - secretRef: {name: SERVICE-settings}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          # Not ready until the migration has run, so the two can be applied together.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 10
          lifecycle:
            # Keeps serving until the Service has stopped sending requests here.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 512Mi}
---
apiVersion: v1
kind: Service
metadata: {name: api}
spec:
  selector: {app: orderflow}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: api}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: orderflow}
