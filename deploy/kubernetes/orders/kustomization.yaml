apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../service]
namePrefix: orders-
labels:
  - pairs: {service: orders}
    includeSelectors: true
patches:
  - target: {kind: Deployment|Job}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: orders}
      - {op: replace, path: /spec/template/spec/containers/0/envFrom/0/secretRef/name, value: orders-settings}
