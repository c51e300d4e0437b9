apiVersion: batch/v1
kind: Job
metadata:
  name: migrate
  labels: {app: orderflow-migrate}
# It stays, with its log, until the next release deletes it by that label: a Job cannot be changed.
spec:
  template:
    metadata:
      labels: {app: orderflow-migrate}
    spec:
      # Each try gets a pod of its own. With OnFailure, the only pod and its log would be deleted after the last try.
      restartPolicy: Never
      containers:
        - name: migrate
          image: orderflow
          args: [migrate, SERVICE]
          envFrom:
            - secretRef: {name: SERVICE-settings}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 256Mi}
