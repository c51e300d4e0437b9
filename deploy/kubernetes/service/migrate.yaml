apiVersion: batch/v1
kind: Job
metadata: {name: migrate}
spec:
  # A Job cannot be changed, so it removes itself to make way for the next release's.
  ttlSecondsAfterFinished: 60
  template:
    metadata:
      labels: {app: orderflow-migrate}
    spec:
      restartPolicy: OnFailure
      containers:
        - name: migrate
          image: orderflow
          args: [migrate, SERVICE]
          envFrom:
            - secretRef: {name: SERVICE-settings}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 256Mi}
