# Needs your image, and a Secret NAME-settings for each service: see docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: orderflow
resources: [orders, warehouse]
images:
  - name: orderflow
    newName: orderflow
    newTag: 3.0.0
# Where each console finds the other services.
configMapGenerator:
  - name: peers
    literals:
      - ORDERS_CONSOLE_PEERS=http://warehouse-api
      - WAREHOUSE_CONSOLE_PEERS=http://orders-api
patches:
  # Ahead of the service's Secret, so that a value in the Secret wins.
  - target: {kind: Deployment, labelSelector: service}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/envFrom/0, value: {configMapRef: {name: peers}}}
