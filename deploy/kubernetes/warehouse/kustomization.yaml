apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../service]
namePrefix: warehouse-
labels:
  - pairs: {service: warehouse}
    includeSelectors: true
patches:
  - target: {kind: Deployment|Job}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: warehouse}
      - {op: replace, path: /spec/template/spec/containers/0/envFrom/0/secretRef/name, value: warehouse-settings}
